//! The two things that the guest must do and busybox cannot.
#![allow(unsafe_code)]

use std::fs::File;
use std::io::Read;
use std::os::fd::AsRawFd;
use std::process::Command;

use rustix::net::{AddressFamily, SocketFlags, SocketType, accept_with, listen, socket_with};

pub const PORT: u32 = 1000;

/// A connection's first line is a shell command, and the rest is its input and output.
pub fn serve() {
    let listener =
        socket_with(AddressFamily::VSOCK, SocketType::STREAM, SocketFlags::CLOEXEC, None).unwrap();
    let address = libc::sockaddr_vm {
        svm_family: AddressFamily::VSOCK.as_raw(),
        svm_reserved1: 0,
        svm_port: PORT,
        svm_cid: libc::VMADDR_CID_ANY,
        svm_zero: [0; 4],
    };
    let len = size_of_val(&address).try_into().unwrap();
    // SAFETY: the address is valid for the length given.
    assert_eq!(unsafe { libc::bind(listener.as_raw_fd(), (&raw const address).cast(), len) }, 0);
    listen(&listener, 128).unwrap();

    loop {
        let stream = File::from(accept_with(&listener, SocketFlags::CLOEXEC).unwrap());
        let next_byte = || {
            let mut byte = [0];
            (&stream).read_exact(&mut byte).ok().map(|()| char::from(byte[0]))
        };
        let line: String = std::iter::from_fn(next_byte).take_while(|&it| it != '\n').collect();
        let copy = || stream.try_clone().unwrap();
        // The guest does not live long enough for its zombies to matter.
        drop(
            Command::new("/bin/sh")
                .args(["-c", &line])
                .stdin(copy())
                .stdout(copy())
                .stderr(copy())
                .spawn(),
        );
    }
}

/// Makes a range of `device` its first partition.
pub fn add_partition(device: &str, start: i64, length: i64) {
    const BLKPG: libc::Ioctl = 0x1269;
    const ADD: i32 = 1;
    #[repr(C)]
    struct Partition(i64, i64, i32, [u8; 128]);
    #[repr(C)]
    struct Request(i32, i32, i32, *const Partition);

    let partition = Partition(start, length, 1, [0; 128]);
    let request = Request(ADD, 0, size_of::<Partition>().try_into().unwrap(), &raw const partition);
    let device = File::open(device).unwrap();
    // SAFETY: these are the structures of `linux/blkpg.h`, and outlive the call.
    let result = unsafe { libc::ioctl(device.as_raw_fd(), BLKPG, &raw const request) };
    assert_eq!(result, 0, "{}", std::io::Error::last_os_error());
}
