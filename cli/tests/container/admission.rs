//! Admission by measured use. It is the same for every kind, and containers fill memory soonest.

use std::pin::pin;
use std::time::Duration;

use dsec_protocol::{ByteSize, Command};
use serde_json::json;

use crate::conformance::Suite;
use crate::support::block_on;
use crate::support::home::Home;

cases![a_create_waits_while_the_budget_is_used_and_not_while_it_is_only_promised];

/// The daemon looks at its memory several times in this.
const A_WHILE: Duration = Duration::from_secs(1);

fn a_create_waits_while_the_budget_is_used_and_not_while_it_is_only_promised(suite: &Suite) {
    let home = Home::new();
    home.configure("memory_budget = '48M'\nspares = 0");
    home.import("busybox", &[], &json!({}));
    let (client, mut spec) = (home.client(), suite.spec("busybox"));
    spec.limits.memory = ByteSize::mib(48);
    block_on(async {
        let first = client.create(spec.clone()).await.unwrap();
        let second = client.create(spec.clone()).await.unwrap();
        for sandbox in [&first, &second] {
            let fill = Command::script("fallocate -l 24M /dev/shm/held");
            assert_eq!(client.exec(&sandbox.id, fill, b"").await.unwrap().stderr, b"");
        }

        let mut third = pin!(client.create(spec));
        assert!(tokio::time::timeout(A_WHILE, &mut third).await.is_err(), "it did not wait");

        // Nor does a rollback that waits in the same line, with saves behind it, hold up another's pause.
        let snapshot = client.snapshot(&second.id).await.unwrap().id;
        let mut rollback = pin!(client.roll_back(&second.id, &snapshot, false));
        assert!(tokio::time::timeout(A_WHILE, &mut rollback).await.is_err(), "it did not wait");
        for _ in 0..8 {
            let (client, id) = (client.clone(), second.id.clone());
            tokio::spawn(async move { client.snapshot(&id).await });
        }
        tokio::task::yield_now().await;
        client.pause(&first.id).await.unwrap();

        client.remove(&first.id).await.unwrap();
        third.await.unwrap();
        rollback.await.unwrap();
    });
}
