//! The warm interpreter, which runs `zygote.py`. It never sees a call's code or input.

use std::cell::Cell;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::rc::Rc;

use dsec_protocol::{Error, Result};
use rustix::io::{FdFlags, fcntl_setfd};
use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags, sendmsg};
use rustix::thread::UnshareFlags;
use tokio::task::spawn_local;

use super::cell::{ChildEnds, READY, Streams};
use super::reaper::{Awaited, Mourners};
use super::slot::Slot;
use super::spawn;
use crate::api::Warmth;
use crate::streams::End;
use crate::sys;

const SOURCE: &str = include_str!("zygote.py");

/// How much of what it has last written explains a failure.
const LAST_WORDS: usize = 4096;

pub struct Zygote {
    control: End,
    children: Mourners,
    forks: Cell<i64>,
}

impl Zygote {
    pub async fn start(warmth: &Warmth) -> Result<Rc<Self>> {
        let (Streams { stdout, stderr, control, .. }, ends) =
            Streams::open().map_err(Error::platform)?;
        let arguments = ["-c".to_owned(), SOURCE.to_owned(), ends.control.as_raw_fd().to_string()];
        let argv = [&warmth.interpreter[..], &arguments, &warmth.preload].concat();
        let command = spawn::command(argv, &warmth.env);
        let keep_control = || Ok(fcntl_setfd(&ends.control, FdFlags::empty())?);
        let pid = sys::fork(None, UnshareFlags::empty(), || {
            spawn::execute(&command, &ends, keep_control)
        });
        pid.map_err(Error::platform)?;
        drop(ends);
        Rc::new(stdout).discard_rest();

        let mut said = Vec::new();
        let report = loop {
            tokio::select! {
                Some(bytes) = stderr.read() => {
                    said.extend(bytes);
                    said.drain(..said.len().saturating_sub(LAST_WORDS));
                }
                report = control.read() => break report,
            }
        };
        if report.as_deref() != Some(READY) {
            said.extend(stderr.read_buffered());
            return Err(spawn::failure(&report.unwrap_or_default(), &said));
        }
        Rc::new(stderr).discard_rest();
        let zygote = Rc::new(Self { control, children: Mourners::default(), forks: Cell::new(0) });
        spawn_local(zygote.clone().hear_of_children());
        Ok(zygote)
    }

    /// Has it fork into `slot` and the cell of `keeper`. The child reports on its control socket.
    pub async fn fork(
        &self,
        slot: &Slot,
        keeper: &OwnedFd,
        ends: ChildEnds,
    ) -> io::Result<Awaited> {
        self.forks.update(|forks| forks + 1);
        let (number, own) =
            (self.forks.get(), [keeper, &ends.control].into_iter().chain(&ends.stdio));
        let descriptors: Vec<_> =
            own.map(AsFd::as_fd).chain(slot.entrances.iter().map(AsFd::as_fd)).collect();
        let (order, child) = (format!("{number} {}", slot.user), self.children.add(number));
        let send = |socket: &OwnedFd| {
            let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(16))];
            let mut control = SendAncillaryBuffer::new(&mut space);
            control.push(SendAncillaryMessage::ScmRights(&descriptors));
            Ok(sendmsg(
                socket,
                &[IoSlice::new(order.as_bytes())],
                &mut control,
                SendFlags::NOSIGNAL,
            )?)
        };
        self.control.write_with(send).await.map(|_| child)
    }

    async fn hear_of_children(self: Rc<Self>) {
        while let Some(notice) = self.control.read().await {
            let mut numbers = str::from_utf8(&notice).unwrap_or_default().split(' ');
            let mut parse = || {
                Some((
                    numbers.next()?.parse().ok()?,
                    numbers.next()?.parse().ok()?,
                    numbers.next()?.parse().ok()?,
                ))
            };
            if let Some((number, status, peak_kib)) = parse() {
                self.children.tell(number, status, peak_kib);
            }
        }
        // The pool is of no use without it, and the daemon makes a new one.
        std::process::exit(1);
    }
}
