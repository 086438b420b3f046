//! A VMM process and its guest, as the test sees them.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::time::{Duration, Instant};

use dsec_snapshot::{Pool, Registration, Snapshot};
use dsec_vmm::Shape;
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;
use tempfile::TempDir;

use crate::bench::{Bench, path_of};
use crate::vmm::{DISK, MEMORY, Order, Origin, VSOCK};

pub const DISK_SIZE: u64 = 8 << 20;
const PATIENCE: Duration = Duration::from_secs(120);

pub struct Remote {
    process: Child,
    directory: TempDir,
    _pager: Option<Registration>,
}

/// A snapshot with its disk.
pub struct Saved {
    snapshot: Snapshot,
    pool: Arc<Pool>,
    disk: Vec<u8>,
}

impl Remote {
    /// Returns once the guest listens.
    pub fn boot(bench: &Bench, shape: Shape) -> Self {
        let (kernel, initramfs) = (path_of(&bench.kernel), path_of(&bench.initramfs));
        let mut remote =
            Self::spawn(bench, &[], DISK_SIZE, Origin::Boot { shape, kernel, initramfs });
        let _: (Duration, Duration) = remote.receive();
        let start = Instant::now();
        remote.resume().unwrap();
        eventually("the guest listens", || remote.try_run("echo up").is_ok_and(|it| it == "up"));
        println!("booted in {:.1?}", start.elapsed());
        remote
    }

    /// Returns the machine paused.
    pub fn restore(bench: &Bench, saved: &Saved, disk_size: u64) -> Self {
        let pool = saved.pool.read_only().unwrap();
        let origin = Origin::Restore {
            state: ByteBuf::from(saved.snapshot.state()),
            layout: saved.snapshot.layout().clone(),
            pool: path_of(&pool),
        };
        let mut remote = Self::spawn(bench, &saved.disk, disk_size, origin);
        let (userfault, base) = remote.receive();
        let process = pidfd_open(Pid::from_child(&remote.process), PidfdFlags::empty()).unwrap();
        let userfault = pidfd_getfd(process, userfault, PidfdGetfdFlags::empty()).unwrap();
        let served = bench.pager.serve(saved.pool.clone(), userfault, base, |it| panic!("{it}"));
        remote._pager = Some(served.unwrap());
        remote.send(&());
        let (restore, confine): (Duration, Duration) = remote.receive();
        println!("restored in {restore:.1?}, confined in {confine:.1?}");
        remote
    }

    fn spawn(bench: &Bench, disk: &[u8], disk_size: u64, origin: Origin) -> Self {
        let directory = TempDir::new_in(&bench.directory).unwrap();
        let mut file = File::create(directory.path().join(DISK)).unwrap();
        file.write_all(disk).and_then(|()| file.set_len(disk_size)).unwrap();
        let mut command = Command::new("/proc/self/exe");
        command.arg("--vmm").current_dir(&directory).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut remote = Self { process: command.spawn().unwrap(), directory, _pager: None };
        remote.send(&(origin, &bench.layers));
        remote
    }

    fn send(&mut self, value: &impl Serialize) {
        // If the process has died, `receive` says how.
        let _ = self.process.stdin.as_ref().unwrap().write_all(&rmp_serde::to_vec(value).unwrap());
    }

    fn receive<T: DeserializeOwned>(&mut self) -> T {
        rmp_serde::from_read(self.process.stdout.as_mut().unwrap())
            .unwrap_or_else(|_| panic!("the VMM ended: {}", self.process.wait().unwrap()))
    }

    pub fn order<T: DeserializeOwned>(&mut self, order: Order) -> T {
        self.send(&order);
        self.receive()
    }

    pub fn resume(&mut self) -> Result<(), String> {
        self.order(Order::Resume)
    }

    /// Leaves the machine paused.
    pub fn save(&mut self, bench: &Bench, name: &str) -> Saved {
        let state: ByteBuf = self.order(Order::Save);
        let memory = File::open(self.directory.path().join(MEMORY)).unwrap();
        let snapshot = Snapshot::save(&bench.store, name, &memory, &state).unwrap();
        let pool = bench.pager.pool(&snapshot).unwrap();
        Saved { snapshot, pool, disk: fs::read(self.disk()).unwrap() }
    }

    pub fn disk(&self) -> PathBuf {
        self.directory.path().join(DISK)
    }

    /// The KiB of host memory that are this process's alone.
    pub fn private_memory(&self) -> u64 {
        let status = fs::read_to_string(format!("/proc/{}/status", self.process.id())).unwrap();
        let line = status.lines().find(|line| line.starts_with("RssAnon")).unwrap();
        line.split_whitespace().nth(1).unwrap().parse().unwrap()
    }

    /// Starts a shell command in the guest, and returns its input and output.
    pub fn start(&self, command: &str) -> UnixStream {
        let mut stream = UnixStream::connect(self.directory.path().join(VSOCK)).unwrap();
        stream.set_read_timeout(Some(PATIENCE)).unwrap();
        // A refusal shows in the reading too.
        let _ = stream.write_all(format!("{command}\n").as_bytes());
        stream
    }

    fn try_run(&self, command: &str) -> std::io::Result<String> {
        finish(self.start(command))
    }

    #[track_caller]
    pub fn run(&self, command: &str) -> String {
        self.try_run(command).unwrap()
    }

    /// Ends the guest with `command`, and checks that the process then winds down in good order.
    pub fn end(mut self, command: &str, expected: &str) -> String {
        let _stream = self.start(command);
        assert_eq!(self.order::<String>(Order::AwaitEvent), expected);
        assert!(self.resume().is_err());
        let console = self.order(Order::Console);
        assert!(self.process.wait().unwrap().success());
        console
    }
}

impl Drop for Remote {
    fn drop(&mut self) {
        if std::thread::panicking() {
            match self.process.try_wait() {
                Ok(None) => eprintln!("console:\n{}", self.order::<String>(Order::Console)),
                ended => eprintln!("the VMM had ended: {ended:?}"),
            }
        }
        let _ = self.process.kill();
        let _ = self.process.wait();
    }
}

/// Closes a command's input, and returns its output.
pub fn finish(mut stream: UnixStream) -> std::io::Result<String> {
    let mut output = String::new();
    stream.shutdown(Shutdown::Write)?;
    stream.read_to_string(&mut output)?;
    Ok(output.trim().into())
}

/// For what a guest does in its own time and announces to nobody.
#[track_caller]
pub fn eventually(what: &str, mut has_happened: impl FnMut() -> bool) {
    let start = Instant::now();
    while !has_happened() {
        assert!(start.elapsed() < PATIENCE, "still waiting until {what}");
        std::thread::sleep(Duration::from_millis(100));
    }
}
