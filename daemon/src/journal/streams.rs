//! A call's input and output. All of both passes through the log of data, so a live caller, one who
//! attaches later and one who asks again all read it in the same way.

use std::io;
use std::sync::Arc;

use dsec_protocol::mux::{MAX_DATA, Stream};
use dsec_protocol::{Error, ErrorCode, Result};

use super::call::{Call, Direction, Progress};
use super::record::Label;
use super::{Journal, State, failed};
use crate::lock;

/// How far a writer may get ahead of the furthest reader.
const MAX_LEAD: u64 = 256 << 10;

const RECENT_PIECES: usize = 256;

/// The log of data is dropped in about this many parts.
const FILES: u64 = 16;

impl Journal {
    /// Adds to a call's input or output, unless that has ended.
    pub fn write(&self, call: &Call, stream: Stream, bytes: &[u8]) -> Result<()> {
        let mut state = lock(&self.state);
        bytes.chunks(MAX_DATA).try_for_each(|piece| self.add(&mut state, call, Some(stream), piece))
    }

    /// Adds the part of `bytes` that is new, given that they belong at `offset` of a call's input.
    pub fn write_input_at(&self, call: &Call, offset: u64, bytes: &[u8]) -> Result<()> {
        let mut state = lock(&self.state);
        let length = call.length(Direction::Input);
        let had = length.checked_sub(offset).ok_or_else(|| {
            Error::invalid(format!(
                "the command has had {length} bytes of input, so none can go at {offset}"
            ))
        })?;
        let new = usize::try_from(had).ok().and_then(|had| bytes.get(had..)).unwrap_or_default();
        new.chunks(MAX_DATA)
            .try_for_each(|piece| self.add(&mut state, call, Some(Stream::Stdin), piece))
    }

    pub fn close_input(&self, call: &Call) -> Result<()> {
        self.add(&mut lock(&self.state), call, None, &[])
    }

    /// Counts bytes that are not to be kept.
    pub fn leave_out(&self, call: &Call, direction: Direction, bytes: usize) {
        call.progress.send_modify(|progress| progress.track_mut(direction).length += bytes as u64);
    }

    /// Reads from `offset`. The writer waits for this reader, unless another is further on.
    pub fn reader(self: &Arc<Self>, call: &Arc<Call>, direction: Direction, offset: u64) -> Reader {
        call.progress.send_modify(|progress| progress.track_mut(direction).readers += 1);
        let position = call.begin.data_from;
        Reader { journal: self.clone(), call: call.clone(), direction, offset, position }
    }

    fn add(
        &self,
        state: &mut State,
        call: &Call,
        stream: Option<Stream>,
        bytes: &[u8],
    ) -> Result<()> {
        let direction = Direction::of(stream);
        if !call.is_running() || direction == Direction::Input && call.is_input_closed() {
            return Ok(());
        }
        self.make_room(state).map_err(in_mid_call(&self.directory))?;
        let label = Label { number: call.begin.number, offset: call.length(direction), stream };
        let position =
            state.data.append(&[&label.encode(), bytes]).map_err(in_mid_call(&self.directory))?;
        call.progress.send_modify(|progress| {
            progress.input_closed |= stream.is_none();
            let track = progress.track_mut(direction);
            track.length += bytes.len() as u64;
            track.recent.drain(..track.recent.len().saturating_sub(RECENT_PIECES));
            track.recent.push_back((label.offset, position));
        });
        Ok(())
    }

    fn make_room(&self, state: &mut State) -> io::Result<()> {
        let State { calls, data, unfinished, .. } = state;
        if data.sizes().1 < self.limit / FILES {
            return Ok(());
        }
        data.roll()?;
        // So that a later daemon knows how far each call has come, whatever is dropped.
        for call in unfinished.values() {
            let input = Some(Stream::Stdin).filter(|_| !call.is_input_closed());
            for stream in [input, Some(Stream::Stdout)] {
                let offset = call.length(Direction::of(stream));
                data.append(&[&Label { number: call.begin.number, offset, stream }.encode()])?;
            }
        }
        while calls.end() + data.sizes().0 + self.limit / FILES > self.limit && data.drop_oldest() {
        }
        Ok(())
    }
}

impl State {
    /// Finds out how far the unfinished calls have come.
    pub(super) fn measure_unfinished(&self) -> io::Result<()> {
        let Some(first) = self.unfinished.values().next() else { return Ok(()) };
        let is_unfinished = |label: &[u8; Label::SIZE]| {
            Label::decode(label).is_some_and(|label| self.unfinished.contains_key(&label.number))
        };
        let mut position = first.begin.data_from;
        while let Some(frame) = self.data.find(position..self.data.end(), is_unfinished)?
            && let Some(Label { number, offset, stream }) = Label::decode(&frame.body)
        {
            position = frame.end();
            self.unfinished[&number].progress.send_modify(|progress| {
                progress.input_closed |= stream.is_none();
                let length = offset + (frame.body.len() - Label::SIZE) as u64;
                progress.track_mut(Direction::of(stream)).length = length;
            });
        }
        Ok(())
    }
}

impl Call {
    /// Waits until the readers are near the end of its input or output. Output that nobody reads
    /// is not held up, since the journal keeps it.
    pub async fn await_readers(&self, direction: Direction) {
        let may_write = |progress: &Progress| {
            let track = progress.track(direction);
            progress.end.is_some()
                || track.length <= track.reached.saturating_add(MAX_LEAD)
                || direction == Direction::Output && track.readers == 0
        };
        let _ = self.progress.subscribe().wait_for(may_write).await;
    }
}

pub struct Reader {
    journal: Arc<Journal>,
    call: Arc<Call>,
    direction: Direction,
    offset: u64,
    /// The next piece is not before this in the log.
    position: u64,
}

impl Reader {
    /// The next piece, or `None` after the last.
    pub async fn next(&mut self) -> Result<Option<(Stream, Vec<u8>)>> {
        let (direction, offset) = (self.direction, self.offset);
        self.call.progress.send_if_modified(|progress| {
            let track = progress.track_mut(direction);
            let was_holding_up = track.length > track.reached.saturating_add(MAX_LEAD);
            track.reached = track.reached.max(offset);
            was_holding_up
        });
        let has_news = |progress: &Progress| {
            let is_over =
                progress.end.is_some() || direction == Direction::Input && progress.input_closed;
            is_over || progress.track(direction).length > offset
        };
        let _ = self.call.progress.subscribe().wait_for(has_news).await;
        self.next_recorded()
    }

    /// As [`Self::next`], but `None` is the end of what there is so far.
    pub fn next_recorded(&mut self) -> Result<Option<(Stream, Vec<u8>)>> {
        if self.offset >= self.call.length(self.direction) {
            return Ok(None);
        }
        match self.find()? {
            Some((Label { offset, stream: Some(stream), .. }, mut bytes, end)) if offset <= self.offset => {
                bytes.drain(..usize::try_from(self.offset - offset).unwrap_or(0));
                (self.offset, self.position) = (self.offset + bytes.len() as u64, end);
                Ok(Some((stream, bytes)))
            }
            _ => Err(Error::new(
                ErrorCode::Evicted,
                format!(
                    "call {} of sandbox {} has been made, and the journal no longer has all of its {}; \
                     raise the daemon's journal_size to keep more",
                    self.call.begin.number,
                    self.call.begin.sandbox,
                    if self.direction == Direction::Input { "input" } else { "output" }
                ),
            )
            .with_progress(dsec_protocol::Progress::Unknown)),
        }
    }

    /// Moves on past what the journal no longer has, and returns the offset.
    pub fn skip_evicted(&mut self) -> Result<u64> {
        let length = self.call.length(self.direction);
        if self.offset < length {
            self.offset = self.offset.max(self.find()?.map_or(length, |(label, ..)| label.offset));
        }
        Ok(self.offset)
    }

    /// The first piece that ends after the offset, and the position after it.
    fn find(&self) -> Result<Option<(Label, Vec<u8>, u64)>> {
        let state = lock(&self.journal.state);
        let (hint, data_to) = {
            let progress = self.call.progress.borrow();
            let recent = &progress.track(self.direction).recent;
            let before = recent.partition_point(|(offset, _)| *offset <= self.offset);
            (
                before.checked_sub(1).map(|last| recent[last].1),
                progress.end.as_ref().map(|end| end.data_to),
            )
        };
        let mut range = hint.unwrap_or(self.position)..data_to.unwrap_or(state.data.end());
        let is_ours = |label: &[u8; Label::SIZE]| {
            Label::decode(label).is_some_and(|label| {
                label.number == self.call.begin.number
                    && Direction::of(label.stream) == self.direction
                    && label.offset + MAX_DATA as u64 > self.offset
            })
        };
        while let Some(mut frame) =
            state.data.find(range.clone(), is_ours).map_err(in_mid_call(&self.journal.directory))?
            && let Some(label) = Label::decode(&frame.body)
        {
            range.start = frame.end();
            frame.body.drain(..Label::SIZE);
            if !frame.body.is_empty() && label.offset + frame.body.len() as u64 > self.offset {
                return Ok(Some((label, frame.body, range.start)));
            }
        }
        Ok(None)
    }
}

impl Drop for Reader {
    fn drop(&mut self) {
        self.call.progress.send_modify(|progress| progress.track_mut(self.direction).readers -= 1);
    }
}

fn in_mid_call(directory: &std::path::Path) -> impl FnOnce(io::Error) -> Error {
    move |error| failed(directory)(error).with_progress(dsec_protocol::Progress::Unknown)
}
