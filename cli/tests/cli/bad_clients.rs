//! A client that breaks the protocol, or never reads, is told or held up, and harms no other.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use dsec_protocol::frame;
use serde_json::{Value, json};

use crate::support::PATIENCE;
use crate::support::census::{number, proc_file};
use crate::support::home::Home;
use crate::support::process::Drive;

fn connect(home: &Home, versions: Value) -> UnixStream {
    let mut stream = UnixStream::connect(home.path().join("dsecd.sock")).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(&frame::encode(&versions).unwrap()).unwrap();
    assert_eq!(frame::read_blocking::<Value>(&mut stream).unwrap(), hello());
    stream
}

fn hello() -> Value {
    json!({ "oldest": 1, "newest": 1 })
}

fn call(number: u32, request: &Value) -> Vec<u8> {
    frame::encode(&json!({ "call": { "call": number, "request": request } })).unwrap()
}

#[test]
fn a_bad_frame_or_version_is_named_and_ends_only_its_connection() {
    let home = Home::new();
    let neighbour = home.client();
    let deep = [&41_u32.to_be_bytes()[..], &[0x91; 40], &[0]].concat();
    for (versions, bytes, code, reason) in [
        (json!({ "oldest": 7, "newest": 9 }), &[][..], "unsupported", "versions 7 to 9"),
        (json!("GET / HTTP/1.1"), &[], "invalid", "expected"),
        (hello(), &[0xff; 4], "invalid", "over the limit"),
        (hello(), &[0, 0, 0, 1, 0xc1], "invalid", ""),
        (hello(), &deep, "invalid", ""),
    ] {
        let mut stream = connect(&home, versions);
        stream.write_all(bytes).unwrap();
        let fail = &frame::read_blocking::<Value>(&mut stream).unwrap()["fail"];
        assert_eq!((&fail["call"], &fail["error"]["code"]), (&json!(0), &json!(code)), "{fail}");
        assert!(fail["error"]["message"].as_str().unwrap().contains(reason), "{fail}");
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }

    let mut stream = connect(&home, hello());
    stream
        .write_all(&[call(1, &json!({ "levitate": {} })), call(2, &json!({ "list": {} }))].concat())
        .unwrap();
    let [first, second] = [(); 2].map(|()| frame::read_blocking::<Value>(&mut stream).unwrap());
    assert!(first["fail"]["error"]["message"].as_str().unwrap().contains("levitate"), "{first}");
    assert_eq!(second["reply"]["response"], json!({ "sandboxes": [] }));
    assert_eq!(crate::support::block_on(neighbour.list()).unwrap(), []);
}

#[test]
fn a_client_that_never_reads_holds_up_nobody_and_little_memory() {
    let home = Home::new();
    home.import("busybox", &[], &json!({}));
    let ids = home.dsec("create --kind container --image busybox -n 50").succeeds();
    let id = ids.lines().next().unwrap();
    let resident = || number(&proc_file(home.host().pid, "status"), "VmRSS") << 10;
    let before = resident();

    // The answers would take 200 MB, and the output as much as it likes.
    let mut deaf = connect(&home, hello());
    let command = json!({ "program": { "script": "seq 3000000" } });
    let exec = json!({ "exec": { "id": id, "command": command } });
    deaf.write_all(&call(1, &json!({ "keyed": { "key": { "name": "k" }, "request": exec } })))
        .unwrap();
    (2..10_000).for_each(|number| deaf.write_all(&call(number, &json!({ "list": {} }))).unwrap());

    // Another caller even gets all of the very command that the first has stopped reading.
    crate::support::eventually(
        || home.dsec(&format!("log {id}")).succeeds(),
        |log| log.contains("seq"),
    );
    assert!(home.dsec(&format!("attach {id} --key k")).succeeds().ends_with("\n3000000\n"));
    assert!(resident() < before + (100 << 20), "{before} {}", resident());
}
