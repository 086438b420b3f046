//! A command's output, from the moment that it is read until the host is sure to have it.

use std::cell::RefCell;
use std::collections::VecDeque;

use dsec_protocol::mux::{MAX_DATA, Outlet, Stream, WINDOW, cost};
use tokio::sync::Notify;

/// How far a command may get ahead of what has been sent, in credit.
const MAX_UNSENT: u32 = 128 << 10;

#[derive(Default)]
pub struct Backlog {
    state: RefCell<State>,
    changed: Notify,
}

#[derive(Default)]
struct State {
    /// The last of those that were sent: as many as can be on their way. The host has the others.
    sent: Queue,
    unsent: Queue,
    length: u64,
    ended: bool,
    abandoned: bool,
}

/// One data frame.
#[derive(Clone)]
struct Piece {
    offset: u64,
    stream: Stream,
    bytes: std::rc::Rc<[u8]>,
}

#[derive(Default)]
struct Queue {
    pieces: VecDeque<Piece>,
    cost: u32,
}

impl Queue {
    fn push(&mut self, piece: Piece) {
        self.cost += cost(&piece.bytes);
        self.pieces.push_back(piece);
    }

    fn pop(&mut self) -> Option<Piece> {
        self.pieces.pop_front().inspect(|piece| self.cost -= cost(&piece.bytes))
    }

    fn at(&self, offset: u64) -> Option<Piece> {
        let index = self.pieces.binary_search_by_key(&offset, |piece| piece.offset).ok()?;
        Some(self.pieces[index].clone())
    }
}

impl Backlog {
    /// Adds `bytes`, waiting while too much is unsent.
    pub async fn write(&self, stream: Stream, bytes: &[u8]) {
        for bytes in bytes.chunks(MAX_DATA) {
            self.wait_until(|state| state.abandoned || state.unsent.cost < MAX_UNSENT).await;
            let state = &mut *self.state.borrow_mut();
            if !state.abandoned {
                state.unsent.push(Piece { offset: state.length, stream, bytes: bytes.into() });
                state.length += bytes.len() as u64;
                self.changed.notify_waiters();
            }
        }
    }

    /// Says that no more will be written.
    pub fn end(&self) {
        self.state.borrow_mut().ended = true;
        self.changed.notify_waiters();
    }

    /// Says that no more will be sent.
    pub fn abandon(&self) {
        self.state.borrow_mut().abandoned = true;
        self.changed.notify_waiters();
    }

    /// Sends all from `offset` to the end. Fails if that is no longer here, or if the caller goes.
    pub async fn send_from(&self, mut offset: u64, to: &Outlet) -> Option<()> {
        loop {
            self.wait_until(|state| state.ended || state.length != offset).await;
            let piece = match &*self.state.borrow() {
                state if state.length == offset => return Some(()),
                state => state.sent.at(offset).or_else(|| state.unsent.at(offset))?,
            };
            to.send(piece.stream, &piece.bytes).await.ok()?;
            offset += piece.bytes.len() as u64;

            let State { sent, unsent, .. } = &mut *self.state.borrow_mut();
            while unsent.pieces.front().is_some_and(|piece| piece.offset < offset) {
                unsent.pop().into_iter().for_each(|piece| sent.push(piece));
            }
            while sent.cost > WINDOW && sent.pop().is_some() {}
            self.changed.notify_waiters();
        }
    }

    /// There is one thread, so nothing changes between the look and the wait.
    async fn wait_until(&self, holds: impl Fn(&State) -> bool) {
        while !holds(&self.state.borrow()) {
            self.changed.notified().await;
        }
    }
}
