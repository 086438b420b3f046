//! Calls over a real socket, with well-behaved and ill-behaved peers.
#![expect(clippy::unwrap_used, reason = "tests")]

use dsec_protocol::mux::{Callee, Caller, Event, Incoming, MAX_DATA, Stream, WINDOW};
use dsec_protocol::{ErrorCode, Progress, frame};
use serde::{Deserialize, Serialize};
use serde_bytes::Bytes;
use std::collections::BTreeMap;
use tokio::io::AsyncWriteExt;
use tokio::net::UnixStream;

#[derive(Serialize, Deserialize)]
enum Ask {
    Echo,
    Flood,
    Forget,
}

#[derive(Serialize)]
enum NewerAsk {
    Echo,
    Teleport,
}

async fn answer(Incoming { request, mut channels, replier }: Incoming<Ask, usize>) {
    let mut total = 0;
    match request {
        Ask::Echo => {
            while let Some(bytes) = channels.input.read().await {
                total += bytes.len();
                channels.output.send(Stream::Stdout, &bytes).await.unwrap();
            }
        }
        Ask::Flood => while channels.output.send(Stream::Stdout, &[0; 999]).await.is_ok() {},
        Ask::Forget => return,
    }
    replier.reply(Ok(total)).await;
}

fn caller<Q: Serialize>(stream: UnixStream) -> Caller<Q, usize> {
    let (reader, writer) = stream.into_split();
    Caller::new(reader, writer, "the peer")
}

fn connect<Q: Serialize>() -> Caller<Q, usize> {
    let (near, far) = UnixStream::pair().unwrap();
    tokio::spawn(async move {
        let (reader, writer) = far.into_split();
        let mut callee = Callee::new(reader, writer);
        while let Ok(incoming) = callee.accept().await {
            tokio::spawn(answer(incoming));
        }
    });
    caller(near)
}

async fn send_raw(stream: &mut UnixStream, message: &impl Serialize) {
    let _ = stream.write_all(&frame::encode(message).unwrap()).await;
}

fn hello(version: u32) -> BTreeMap<&'static str, u32> {
    BTreeMap::from([("oldest", version), ("newest", version), ("added_later", 1)])
}

#[tokio::test]
async fn bytes_arrive_whole_beside_a_stream_that_nobody_reads() {
    let caller = connect();
    let _unread = caller.start(&Ask::Flood).await.unwrap();
    let mut rng = fastrand::Rng::with_seed(7);
    let sent: Vec<u8> = (0..5 * WINDOW).map(|_| rng.u8(..)).collect();
    let call = caller.start(&Ask::Echo).await.unwrap();
    let (input, mut events) = (call.input, call.events);
    let feed = async {
        let mut rest = sent.as_slice();
        while !rest.is_empty() {
            let (piece, tail) = rest.split_at(rest.len().min(1 << rng.u32(0..18)));
            input.write(piece).await.unwrap();
            rest = tail;
        }
        input.close().await;
    };
    let collect = async {
        let mut received = Vec::new();
        loop {
            match events.next().await {
                Event::Output(_, bytes) => received.extend(bytes),
                Event::Done(total) => return (received, total),
            }
        }
    };
    let ((), (received, total)) = tokio::join!(feed, collect);
    assert_eq!(total, Ok(sent.len()));
    assert!(received == sent);
}

#[tokio::test]
async fn an_unknown_request_fails_alone() {
    let caller = connect();
    assert_eq!(caller.call(&NewerAsk::Teleport).await.unwrap_err().code, ErrorCode::Invalid);
    let call = caller.start(&NewerAsk::Echo).await.unwrap();
    call.input.close().await;
    assert_eq!(call.events.reply().await, Ok(0));
}

#[tokio::test]
async fn a_forgotten_call_is_a_platform_error() {
    let error = connect().call(&Ask::Forget).await.unwrap_err();
    assert_eq!((error.code, error.progress), (ErrorCode::Platform, Progress::Unknown));
}

#[tokio::test]
async fn a_peer_of_another_version_is_named() {
    let (near, mut far) = UnixStream::pair().unwrap();
    send_raw(&mut far, &hello(9)).await;
    let error = caller(near).call(&Ask::Echo).await.unwrap_err();
    assert!(error.message.contains("versions 9 to 9"), "{error}");
}

#[tokio::test]
async fn a_peer_that_ignores_its_credit_is_cut_off() {
    #[derive(Serialize)]
    #[serde(rename_all = "snake_case")]
    enum Raw<'a> {
        Data { call: u64, stream: Stream, bytes: &'a Bytes },
    }
    let (near, mut far) = UnixStream::pair().unwrap();
    let caller = caller(near);
    let _unread = caller.start(&Ask::Flood).await.unwrap();
    send_raw(&mut far, &hello(1)).await;
    let piece = vec![0; MAX_DATA];
    for _ in 0..=WINDOW as usize / MAX_DATA {
        let data = Raw::Data { call: 1, stream: Stream::Stdout, bytes: Bytes::new(&piece) };
        send_raw(&mut far, &data).await;
    }
    assert!(caller.closed().await.message.contains("more data than its credit"));
}

#[tokio::test]
async fn an_oversized_frame_is_refused_before_it_is_read() {
    let (near, mut far) = UnixStream::pair().unwrap();
    far.write_all(&[0xff; 4]).await.unwrap();
    assert!(caller::<Ask>(near).closed().await.message.contains("over the limit"));
}
