//! What is kept in memory of a journal: where each call is, and which has each key.

use std::collections::{BTreeMap, HashMap};
use std::io;
use std::sync::Arc;
use std::time::Instant;

use super::log::Log;
use super::record::{Begin, End, Record, VERSION};
use super::{Call, Mark};

pub struct State {
    pub calls: Log,
    pub data: Log,
    /// For each call, the positions of its beginning and its end.
    pub places: Vec<(u64, Option<u64>)>,
    pub keys: HashMap<Box<str>, u64>,
    /// The calls whose end is not in the log.
    pub unfinished: BTreeMap<u64, Arc<Call>>,
    pub last_started_us: u64,
    pub last_used: Instant,
    /// If so, any key may have been used.
    pub is_damaged: bool,
}

impl State {
    pub fn new(Mark([calls, data]): Mark) -> Self {
        Self {
            calls,
            data,
            places: Vec::new(),
            keys: HashMap::new(),
            unfinished: BTreeMap::new(),
            last_started_us: 0,
            last_used: Instant::now(),
            is_damaged: false,
        }
    }

    pub fn append(&mut self, record: &Record<&Begin, &End>) -> io::Result<u64> {
        self.calls.append(&[&rmp_serde::to_vec_named(record).map_err(io::Error::other)?])
    }

    pub fn take_in(&mut self, position: u64, body: &[u8]) -> io::Result<()> {
        match rmp_serde::from_slice::<Record>(body) {
            Ok(Record::Version(..=VERSION)) => {}
            Ok(Record::Begin(begin)) if begin.number == self.places.len() as u64 + 1 => {
                self.note_begin(position, begin);
            }
            Ok(Record::End(end)) if self.unfinished.contains_key(&end.number) => {
                self.note_end(Some(position), &end);
            }
            Ok(Record::Begin(_) | Record::End(_)) => self.is_damaged = true,
            // Its checksum is right.
            Ok(Record::Version(_)) | Err(_) => {
                return Err(io::Error::other("it is from a newer dsec; upgrade this one"));
            }
        }
        Ok(())
    }

    pub fn note_begin(&mut self, position: u64, begin: Begin) -> Arc<Call> {
        self.places.push((position, None));
        self.keys.extend(begin.key.as_ref().map(|key| (key.name.as_str().into(), begin.number)));
        self.last_started_us = begin.started_us;
        self.unfinished.entry(begin.number).or_insert(Arc::new(Call::new(begin, None))).clone()
    }

    pub fn note_end(&mut self, position: Option<u64>, end: &End) {
        self.last_used = Instant::now();
        if let Some(key) = self.unfinished.get(&end.number).and_then(|call| call.begin.key.as_ref())
            && !end.keeps_key
            && self.keys.get(key.name.as_str()) == Some(&end.number)
        {
            self.keys.remove(key.name.as_str());
        }
        if let Some(place) = index_of(end.number).and_then(|index| self.places.get_mut(index))
            && position.is_some()
        {
            place.1 = position;
            self.unfinished.remove(&end.number);
        }
    }

    pub fn call(&self, number: u64) -> io::Result<Option<Arc<Call>>> {
        let Some(&(begin, Some(end))) = index_of(number).and_then(|index| self.places.get(index))
        else {
            return Ok(self.unfinished.get(&number).cloned());
        };
        let read = |position| {
            let frame = self.calls.find(position..position + 1, |_: &[u8; 0]| true)?;
            io::Result::Ok(
                frame.and_then(|frame| rmp_serde::from_slice::<Record>(&frame.body).ok()),
            )
        };
        match (read(begin)?, read(end)?) {
            (Some(Record::Begin(begin)), Some(Record::End(end))) => {
                Ok(Some(Arc::new(Call::new(begin, Some(end)))))
            }
            _ => Err(io::Error::other("it is damaged")),
        }
    }
}

fn index_of(number: u64) -> Option<usize> {
    usize::try_from(number).ok()?.checked_sub(1)
}
