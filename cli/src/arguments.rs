//! The command line. The comments here are the help text.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};
use dsec_protocol::api::{Kind, Limits, Spec};
use dsec_protocol::{ByteSize, Command, Error, Result, SandboxId, check_env_name, parse_duration};

use crate::terminal;

/// Sandboxes for agentic reinforcement learning
#[derive(Parser)]
#[command(name = "dsec", version, after_help = AFTER_HELP)]
pub struct Cli {
    #[command(subcommand)]
    pub command: Subcommands,
}

const AFTER_HELP: &str = "\
DSEC_HOME is the state directory (default /var/lib/dsec). If no daemon serves it, one is started.
DSEC_HOST=unix:PATH names another daemon.";

// Only the command that is run has its options built.
#[derive(Subcommand)]
#[command(defer = true)]
pub enum Subcommands {
    /// Create a sandbox, run a command in it and destroy it
    Run {
        #[command(flatten)]
        sandbox: SandboxOptions,
        #[command(flatten)]
        command: CommandOptions,
    },
    /// Create sandboxes and print their ids
    Create(SandboxOptions),
    /// Run a command in a sandbox
    Exec {
        /// The sandbox, as `dsec create` or `dsec ls` prints it
        id: SandboxId,
        #[command(flatten)]
        context: Context,
        #[command(flatten)]
        command: CommandOptions,
    },
    /// Copy a file or a tree into or out of a sandbox
    Cp {
        /// A local path, or ID:PATH. With a final /. only a directory's contents are copied
        source: OsString,
        /// A local path, or ID:PATH
        destination: OsString,
    },
    /// List sandboxes
    Ls {
        /// Print only their ids
        #[arg(short, long, conflicts_with = "json")]
        quiet: bool,
        #[command(flatten)]
        format: Format,
    },
    /// Describe a sandbox
    Inspect {
        id: SandboxId,
        #[command(flatten)]
        format: Format,
    },
    /// Destroy sandboxes
    Rm {
        #[arg(required = true, value_name = "ID")]
        ids: Vec<SandboxId>,
    },
    /// Save a microVM whole, or a container's files, and print the snapshot's id
    Snapshot(SnapshotOptions),
    /// Make sandboxes that go on from where one is, and print their ids
    Fork {
        id: SandboxId,
        /// How many
        #[arg(short = 'n', value_name = "N", default_value_t = 1)]
        count: u16,
        /// Fork a container although it has live processes, which its forks will lack
        #[arg(long)]
        files_only: bool,
    },
    /// Put a sandbox back to a snapshot
    Rollback {
        id: SandboxId,
        snapshot: String,
        /// Roll a container back although it has live processes, which then end
        #[arg(long)]
        files_only: bool,
    },
    /// Stop sandboxes and free their memory. Using one resumes it
    Pause(Selection),
    /// Let paused sandboxes run again
    Resume(Selection),
    /// Import, list and remove images
    #[command(subcommand)]
    Image(ImageCommand),
    /// Say what this host can run, and how to mend the rest
    Doctor(Format),
    /// Run the daemon in the foreground
    Daemon(DaemonOptions),
    /// Stop the daemon. Sandboxes run on, and the next daemon adopts them
    Shutdown {
        /// Also end every sandbox and undo every mount
        #[arg(long)]
        destroy: bool,
    },
}

#[derive(Subcommand)]
pub enum ImageCommand {
    /// Make an image of a root directory or tar, an OCI layout or a `docker save` archive
    Import {
        /// A path, or - for standard input
        source: PathBuf,
        /// What to call it, such as python or tools:3
        name: String,
    },
    /// List images
    Ls(Format),
    /// Remove images. Sandboxes that run them go on
    Rm {
        #[arg(required = true, value_name = "NAME")]
        names: Vec<String>,
    },
}

#[derive(Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
pub struct SnapshotOptions {
    #[arg(required = true)]
    pub id: Option<SandboxId>,
    #[command(subcommand)]
    pub command: Option<SnapshotCommand>,
}

#[derive(Subcommand)]
pub enum SnapshotCommand {
    /// List snapshots
    Ls(Format),
    /// Remove snapshots. What was made from them goes on
    Rm {
        #[arg(required = true, value_name = "SNAPSHOT")]
        ids: Vec<String>,
    },
}

#[derive(Args)]
#[group(required = true, multiple = false)]
pub struct Selection {
    #[arg(value_name = "ID")]
    pub ids: Vec<SandboxId>,
    /// All sandboxes of a job
    #[arg(long, value_name = "NAME")]
    pub job: Option<String>,
}

#[derive(Args, Clone, Copy)]
pub struct Format {
    /// Print JSON
    #[arg(long)]
    pub json: bool,
}

#[derive(Args)]
pub struct DaemonOptions {
    /// The memory that all sandboxes together may use [default: 90% of the host's]
    #[arg(long, value_name = "SIZE")]
    pub memory_budget: Option<ByteSize>,
    /// The kind for creates that name none
    #[arg(long, value_name = "KIND")]
    pub default_kind: Option<Kind>,
    /// Leave the terminal's session, and tell on stdout how the start went
    #[arg(long, hide = true)]
    pub detached: bool,
}

#[derive(Args)]
pub struct SandboxOptions {
    /// microvm or container [default: microvm where the host can run one]
    #[arg(long)]
    pub kind: Option<Kind>,
    /// The image [default: host, made of this host's shell, core utilities and Python]
    #[arg(long, value_name = "NAME")]
    image: Option<String>,
    /// Go on from a snapshot, with its kind, image and limits
    #[arg(long, value_name = "SNAPSHOT", conflicts_with_all = ["image", "memory", "cpus", "disk", "processes"])]
    from: Option<String>,
    /// How many sandboxes
    #[arg(short = 'n', value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..=32_000))]
    pub count: u16,
    /// The memory limit
    #[arg(long, value_name = "SIZE", default_value_t = Limits::default().memory)]
    memory: ByteSize,
    /// The number of CPUs
    #[arg(long, value_name = "N", default_value_t = Limits::default().cpus)]
    cpus: u16,
    /// The room for files that it writes
    #[arg(long, value_name = "SIZE", default_value_t = Limits::default().disk)]
    disk: ByteSize,
    /// The limit on processes and threads
    #[arg(long, value_name = "N", default_value_t = Limits::default().processes)]
    processes: u32,
    /// A label. Jobs take turns when creates have to wait
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
    #[command(flatten)]
    context: Context,
}

#[derive(Args, Default)]
pub struct Context {
    /// Set a variable. NAME alone passes on its value from here
    #[arg(short, long, value_name = "NAME=VALUE", value_parser = parse_variable)]
    env: Vec<(String, String)>,
    /// The user to run as, by name or number
    #[arg(short, long, value_name = "USER[:GROUP]")]
    user: Option<String>,
    /// The directory to start in
    #[arg(short, long, value_name = "PATH")]
    workdir: Option<String>,
}

#[derive(Args)]
pub struct CommandOptions {
    /// Pass standard input on
    #[arg(short, long)]
    pub interactive: bool,
    /// Run it on a terminal
    #[arg(short, long)]
    pub tty: bool,
    /// Kill it, with all that it started, after this long; exit with 124
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    timeout: Option<Duration>,
    /// Keep at most this much of each output stream, or all of it with `none` [default: 64M]
    #[arg(long, value_name = "SIZE", value_parser = parse_output_limit)]
    max_output: Option<ByteSize>,
    /// Print the outcome and the output as one line of JSON
    #[arg(long)]
    pub json: bool,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true, value_name = "CMD")]
    argv: Vec<OsString>,
}

impl SandboxOptions {
    pub fn into_spec(self) -> Spec {
        let mut spec = Spec::default();
        (spec.kind, spec.image, spec.from, spec.job) = (self.kind, self.image, self.from, self.job);
        (spec.limits.memory, spec.limits.cpus) = (self.memory, self.cpus);
        (spec.limits.disk, spec.limits.processes) = (self.disk, self.processes);
        let Context { env, user, workdir } = self.context;
        (spec.env, spec.user, spec.workdir) = (env.into_iter().collect(), user, workdir);
        spec
    }
}

impl CommandOptions {
    pub fn into_command(self, Context { env, user, workdir }: Context) -> Command {
        let mut command = Command::argv(self.argv.into_iter().map(OsString::into_vec));
        (command.env, command.user, command.workdir) = (env.into_iter().collect(), user, workdir);
        command.stdin = self.interactive;
        command.terminal = self.tty.then(terminal::size);
        command.timeout_ms = self.timeout.map(|it| it.as_millis().try_into().unwrap_or(u64::MAX));
        command.max_output = self.max_output;
        command
    }
}

fn parse_variable(text: &str) -> Result<(String, String)> {
    let (name, value) =
        text.split_once('=').map_or((text, None), |(name, value)| (name, Some(value)));
    check_env_name(name)?;
    let value = value.map(str::to_owned).or_else(|| std::env::var(name).ok());
    let unset = || Error::invalid(format!("{name} is not set here; write {name}=VALUE"));
    Ok((name.to_owned(), value.ok_or_else(unset)?))
}

fn parse_output_limit(text: &str) -> Result<ByteSize> {
    if text == "none" { Ok(ByteSize(u64::MAX)) } else { text.parse() }
}

#[cfg(test)]
mod tests {
    use clap::CommandFactory;

    use super::*;

    #[test]
    fn the_definition_is_consistent() {
        Cli::command().debug_assert();
    }

    #[test]
    fn options_after_the_program_belong_to_it() {
        let cli =
            Cli::try_parse_from(["dsec", "exec", "-t", "ab", "-i", "ls", "-t", "--json"]).unwrap();
        let Subcommands::Exec { command, .. } = cli.command else { panic!("not exec") };
        assert!(command.tty && command.interactive && !command.json);
        assert_eq!(command.argv, ["ls", "-t", "--json"]);
    }
}
