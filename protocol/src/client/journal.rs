//! Reading a sandbox's journal, and running it again.

use std::marker::PhantomData;

use serde::de::DeserializeOwned;

use super::Client;
use crate::api::{Comparison, Entry, Request, Response};
use crate::mux::{Event, Events};
use crate::{Error, Result, SandboxId, frame};

/// A call whose output is a series of frames.
pub struct Items<T> {
    events: Events<Response>,
    unread: Vec<u8>,
    response: Option<Response>,
    items: PhantomData<fn() -> T>,
}

impl<T: DeserializeOwned> Items<T> {
    /// The next one, or `None` once the call has succeeded.
    pub async fn next(&mut self) -> Result<Option<T>> {
        while self.response.is_none() {
            if let Some((prefix, rest)) = self.unread.split_first_chunk()
                && let Some(body) =
                    rest.get(..frame::body_length(*prefix).map_err(Error::platform)?)
            {
                let (item, length) = (frame::decode(body), prefix.len() + body.len());
                self.unread.drain(..length);
                return item.map(Some).map_err(Error::platform);
            }
            match self.events.next().await {
                Event::Output(_, bytes) => self.unread.extend(bytes),
                Event::Done(result) => self.response = Some(result?),
            }
        }
        Ok(None)
    }

    /// The call's answer, once [`Self::next`] has given `None`.
    pub fn into_response(self) -> Option<Response> {
        self.response
    }
}

impl Client {
    /// A sandbox's calls, or only those that are `running`, oldest first.
    pub async fn log(&self, id: &SandboxId, running: bool) -> Result<Items<Entry>> {
        self.items(Request::Log { id: id.clone(), running }).await
    }

    /// What is recorded of the input of `entry`, in the journal of `id`, and then of its output.
    pub async fn recorded(&self, id: &SandboxId, entry: &Entry) -> Result<Events<Response>> {
        let Entry { rollbacks, number, .. } = *entry;
        Ok(self.call(Request::Recorded { id: id.clone(), rollbacks, number }).await?.events)
    }

    /// Runs a sandbox's history in a new one. The answer is a [`Response::Replay`].
    pub async fn replay(&self, id: &SandboxId, keep: bool) -> Result<Items<Comparison>> {
        self.items(Request::Replay { id: id.clone(), keep }).await
    }

    async fn items<T>(&self, request: Request) -> Result<Items<T>> {
        let events = self.call(request).await?.events;
        Ok(Items { events, unread: Vec::new(), response: None, items: PhantomData })
    }
}
