//! Work that many may ask for at once, and that is done once for all of them.

use std::collections::HashMap;
use std::hash::Hash;
use std::sync::{Arc, Mutex};

use tokio::sync::OnceCell;

use crate::lock;

/// The work that is under way, by key.
pub struct SingleFlight<K, T>(Mutex<HashMap<K, Arc<OnceCell<T>>>>);

impl<K, T> Default for SingleFlight<K, T> {
    fn default() -> Self {
        Self(Mutex::default())
    }
}

impl<K: Eq + Hash + Clone, T: Clone> SingleFlight<K, T> {
    /// The result of `work`, or of the same that is under way for `key`. It is not remembered.
    pub async fn run(&self, key: K, work: impl Future<Output = T>) -> T {
        let flight = lock(&self.0).entry(key.clone()).or_default().clone();
        let finish = async || {
            let result = work.await;
            lock(&self.0).remove(&key);
            result
        };
        flight.get_or_init(finish).await.clone()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn those_who_wait_share_a_result_and_later_ones_start_anew() {
        let flights = SingleFlight::default();
        let slow = async {
            tokio::task::yield_now().await;
            1
        };
        let results = tokio::join!(
            flights.run("a", slow),
            flights.run("a", async { 2 }),
            flights.run("b", async { 3 })
        );
        assert_eq!(results, (1, 1, 3));
        assert_eq!(flights.run("a", async { 4 }).await, 4);
    }
}
