//! The daemon's requests and responses.
//!
//! Structures travel as maps with named fields. A peer ignores fields that it does not know and
//! defaults those that are missing, so fields can be added.

use std::collections::BTreeMap;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::{ByteSize, Command, Error, Exit, SandboxId};

/// A call to the daemon.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "each variant describes its fields")]
pub enum Request {
    /// Starts a sandbox. Answered by [`Response::Sandbox`] once it can run commands.
    Create(Spec),
    /// Answered by [`Response::Sandboxes`], oldest first.
    List {},
    /// Answered by [`Response::Sandbox`], with its memory use.
    Inspect { id: SandboxId },
    /// Ends a sandbox and discards its files.
    Remove { id: SandboxId },
    /// Runs a command, with its input and output as the call's. Answered by [`Response::Exit`].
    Exec { id: SandboxId, command: Command },
    /// Writes the call's input, a [`crate::tree`], to `path`; or, if `path` is a directory, to
    /// `name` in it.
    Upload { id: SandboxId, path: ByteBuf, name: ByteBuf },
    /// Sends the [`crate::tree`] at `path` as the call's output.
    Download { id: SandboxId, path: ByteBuf },
    /// Saves a sandbox durably. Answered by [`Response::Snapshot`].
    Snapshot { id: SandboxId },
    /// Answered by [`Response::Snapshots`], oldest first.
    ListSnapshots {},
    /// Forgets a snapshot. What was made from it goes on.
    RemoveSnapshot { snapshot: String },
    /// Makes `count` sandboxes that go on from where this one is, or none. Answered by
    /// [`Response::Sandboxes`]. If it has processes that they would lack, this needs `files_only`.
    Fork {
        id: SandboxId,
        count: u16,
        #[serde(default)]
        files_only: bool,
    },
    /// Puts a sandbox back to a snapshot, under its own id. If it has processes and its snapshots
    /// hold none, this needs `files_only`.
    Rollback {
        id: SandboxId,
        snapshot: String,
        #[serde(default)]
        files_only: bool,
    },
    /// Stops a sandbox and frees its memory. Any call that needs it to run resumes it.
    Pause { id: SandboxId },
    /// Lets a paused sandbox run again.
    Resume { id: SandboxId },
    /// Makes an image of `source`, an absolute path on the daemon's host. Answered by
    /// [`Response::Image`].
    ImportImage { source: ByteBuf, name: String },
    /// Answered by [`Response::Images`].
    ListImages {},
    /// Forgets an image. Sandboxes that run it go on.
    RemoveImage { name: String },
    /// Answered by [`Response::Host`].
    Host {},
    /// Stops the daemon. Sandboxes go on unless `destroy` is set.
    Shutdown { destroy: bool },
}

/// The answer to a [`Request`] that succeeded.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
#[expect(missing_docs, reason = "the requests say which answers them")]
pub enum Response {
    Done {},
    Sandbox(Box<Sandbox>),
    Sandboxes(Vec<Sandbox>),
    Exit(Exit),
    Snapshot(Snapshot),
    Snapshots(Vec<Snapshot>),
    Image(Image),
    Images(Vec<Image>),
    Host(Host),
}

/// How a sandbox is isolated.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Kind {
    /// A KVM virtual machine with its own kernel.
    MicroVm,
    /// Namespaces, seccomp and cgroups on the host's kernel.
    Container,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::MicroVm => "microvm",
            Self::Container => "container",
        })
    }
}

impl FromStr for Kind {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        match text {
            "microvm" => Ok(Self::MicroVm),
            "container" => Ok(Self::Container),
            _ => Err(Error::invalid(format!("{text:?} is not a kind; use microvm or container"))),
        }
    }
}

/// What a kind of sandbox can do.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Capabilities {
    /// What its snapshots and forks have of it.
    pub snapshot_holds: Holds,
    /// How it is paused.
    pub pause: PauseMethod,
}

impl Capabilities {
    /// Capabilities with these fields.
    pub fn new(snapshot_holds: Holds, pause: PauseMethod) -> Self {
        Self { snapshot_holds, pause }
    }
}

/// What a snapshot has of a sandbox.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Holds {
    /// Its memory, processes and disk.
    Everything,
    /// The files of its root file system, and no process.
    Files,
}

impl fmt::Display for Holds {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Everything => "memory, processes and disk",
            Self::Files => "files only",
        })
    }
}

/// What becomes of a paused sandbox.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum PauseMethod {
    /// It goes to disk whole, and outlives a restart of the host.
    Save,
    /// Its processes stand still, and the host takes back what memory it can.
    Freeze,
}

/// The sandbox to create.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Spec {
    /// The default is the daemon's `default_kind`, else a microVM. It is never swapped for another.
    pub kind: Option<Kind>,
    /// The default is the built-in image `host`.
    pub image: Option<String>,
    /// A snapshot to go on from. It then has the snapshot's kind, image and limits.
    pub from: Option<String>,
    /// What it may use.
    pub limits: Limits,
    /// Variables for every command, on top of the image's.
    pub env: BTreeMap<String, String>,
    /// The user for every command, in place of the image's.
    pub user: Option<String>,
    /// The directory for every command, in place of the image's. It is made if it is missing.
    pub workdir: Option<String>,
    /// A label. Jobs take turns when creates have to wait.
    pub job: Option<String>,
    /// Destroys the sandbox when the connection that created it closes.
    pub ephemeral: bool,
}

/// The most that a sandbox may use.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Limits {
    /// Memory. A microVM's kernel lives within it.
    pub memory: ByteSize,
    /// CPUs, as `nproc` reports them.
    pub cpus: u16,
    /// The size of the file system that takes its writes.
    pub disk: ByteSize,
    /// Processes and threads.
    pub processes: u32,
}

impl Default for Limits {
    fn default() -> Self {
        Self { memory: ByteSize::mib(512), cpus: 1, disk: ByteSize::gib(8), processes: 2048 }
    }
}

/// A sandbox, as the daemon knows it.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sandbox {
    /// Its id.
    pub id: SandboxId,
    /// Its kind.
    pub kind: Kind,
    /// What its kind can do.
    pub capabilities: Capabilities,
    /// Whether it can take calls.
    pub state: State,
    /// Why it cannot, when it has failed.
    pub failure: Option<Error>,
    /// The name that its image had at create.
    pub image: String,
    /// The digest that the name resolved to.
    pub image_digest: String,
    /// What it may use.
    pub limits: Limits,
    /// Its job.
    pub job: Option<String>,
    /// When it was created, in milliseconds since 1970.
    pub created_ms: u64,
    /// The host's id for the container's init or the microVM's VMM; 0 if there is none.
    pub pid: i32,
    /// The host memory charged to it alone. Only [`Request::Inspect`] measures this.
    pub memory_used: Option<ByteSize>,
}

/// Where a sandbox is in its life.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// It takes calls.
    Running,
    /// It stands still, and any call that needs it to run resumes it.
    Paused,
    /// It has ended unasked, and stays listed until it is removed.
    Failed,
    /// A state that only a newer version knows.
    #[serde(other)]
    Other,
}

/// A sandbox as it was at one moment.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    /// Its id.
    pub id: String,
    /// The sandbox that it was taken of.
    pub sandbox: SandboxId,
    /// That sandbox's kind.
    pub kind: Kind,
    /// What it has of that sandbox.
    pub holds: Holds,
    /// Its image.
    pub image: String,
    /// Its job.
    pub job: Option<String>,
    /// What had changed since that sandbox was last saved or started, before compression.
    pub size: ByteSize,
    /// When it was taken, in milliseconds since 1970.
    pub created_ms: u64,
}

/// An image in the store.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Image {
    /// Its name.
    pub name: String,
    /// Identifies its layers and configuration.
    pub digest: String,
    /// How many layers it has.
    pub layers: usize,
    /// Their total size, uncompressed.
    pub size: ByteSize,
    /// When it was imported, in milliseconds since 1970.
    pub created_ms: u64,
}

/// The daemon and what its host can run.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    /// The daemon's version.
    pub version: String,
    /// The daemon's process id.
    pub pid: u32,
    /// The kind for creates that name none, if one is configured.
    pub default_kind: Option<Kind>,
    /// The kinds that this host cannot run, each with the cause and the cure.
    pub unavailable: BTreeMap<Kind, String>,
    /// The memory that all sandboxes together may use.
    pub memory_budget: ByteSize,
    /// How many times this daemon has booted a kernel to make a template.
    pub boots: u64,
    /// How many of its microVMs' page faults it has served.
    pub page_faults: u64,
}
