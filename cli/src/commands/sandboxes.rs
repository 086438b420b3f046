//! `dsec create`, `ls`, `inspect` and `rm`.

use dsec_protocol::api::{Kind, Sandbox, Spec, State};
use dsec_protocol::{Client, Error, Result, SandboxId};
use tokio::signal::unix::{SignalKind, signal};
use tokio::task::JoinSet;

use super::report_each;
use crate::arguments::{Format, SandboxOptions};
use crate::connect::connect;
use crate::output;

/// Enough to keep a large host busy, and few enough that a failure stops the rest soon.
const CREATES_AT_ONCE: usize = 256;

pub async fn create(options: SandboxOptions) -> Result<u8> {
    let ids = create_all(&connect().await?, options, false).await?;
    ids.iter().try_for_each(output::line).map(|()| 0)
}

/// Creates all the sandboxes that `options` asks for, or none.
pub async fn create_all(
    client: &Client,
    options: SandboxOptions,
    ephemeral: bool,
) -> Result<Vec<SandboxId>> {
    let count = options.count;
    let mut spec = options.into_spec();
    spec.ephemeral = ephemeral;
    let mut fell_back = false;
    if spec.kind.is_none() && spec.from.is_none() {
        let host = client.host().await?;
        fell_back = host.default_kind.is_none() && host.unavailable.contains_key(&Kind::MicroVm);
        spec.kind = fell_back.then_some(Kind::Container);
    }
    // A lone create is undone by the daemon if this process dies, and ephemeral ones always are.
    let interruption = interrupted(count > 1 && !ephemeral);
    let ids = create_or_undo(client, &spec, count, interruption).await?;
    if fell_back {
        output::note(
            "using a container, because this host cannot run a microVM; `dsec doctor` says why",
        );
    }
    Ok(ids)
}

async fn create_or_undo(
    client: &Client,
    spec: &Spec,
    mut left: u16,
    interruption: impl Future<Output = Error>,
) -> Result<Vec<SandboxId>> {
    let mut interruption = std::pin::pin!(interruption);
    let (mut creates, mut ids, mut failure) = (JoinSet::new(), Vec::new(), None);
    loop {
        while failure.is_none() && left > 0 && creates.len() < CREATES_AT_ONCE {
            let (client, spec) = (client.clone(), spec.clone());
            creates.spawn(async move { client.create(spec).await });
            left -= 1;
        }
        tokio::select! {
            biased;
            error = &mut interruption, if failure.is_none() => failure = Some(error),
            created = creates.join_next() => match created.map(|it| it.map_err(Error::platform)?) {
                Some(Ok(sandbox)) => ids.push(sandbox.id),
                Some(Err(error)) => failure = failure.or(Some(error)),
                None => break,
            },
        }
    }
    let Some(failure) = failure else { return Ok(ids) };
    for id in &ids {
        let _ = client.remove(id).await;
    }
    Err(failure)
}

/// Waits for `SIGINT` or `SIGTERM`, if this process is to `handle` them.
async fn interrupted(handle: bool) -> Error {
    let listen =
        || Some((signal(SignalKind::interrupt()).ok()?, signal(SignalKind::terminate()).ok()?));
    let Some((mut interrupt, mut terminate)) = handle.then(listen).flatten() else {
        return std::future::pending().await;
    };
    tokio::select! {
        _ = interrupt.recv() => {}
        _ = terminate.recv() => {}
    }
    Error::invalid("interrupted; the sandboxes made so far were removed")
}

pub async fn list(quiet: bool, format: Format) -> Result<u8> {
    let sandboxes = connect().await?.list().await?;
    let row = |sandbox: Sandbox| {
        [
            sandbox.id.to_string(),
            sandbox.kind.to_string(),
            state_name(sandbox.state).to_owned(),
            sandbox.image,
            sandbox.limits.memory.to_string(),
            sandbox.limits.cpus.to_string(),
            output::age(sandbox.created_ms),
            sandbox.job.unwrap_or_default(),
        ]
    };
    let header = ["ID", "KIND", "STATE", "IMAGE", "MEMORY", "CPUS", "AGE", "JOB"].map(String::from);
    if format.json {
        output::json(&sandboxes)?;
    } else if quiet {
        sandboxes.iter().try_for_each(|sandbox| output::line(&sandbox.id))?;
    } else {
        output::table([header].into_iter().chain(sandboxes.into_iter().map(row)))?;
    }
    Ok(0)
}

pub async fn inspect(id: SandboxId, format: Format) -> Result<u8> {
    let sandbox = connect().await?.inspect(&id).await?;
    if format.json {
        return output::json(&sandbox).map(|()| 0);
    }
    let fields = [
        ("id", Some(sandbox.id.to_string())),
        ("kind", Some(sandbox.kind.to_string())),
        ("state", Some(state_name(sandbox.state).to_owned())),
        ("failure", sandbox.failure.map(|error| error.message)),
        ("image", Some(format!("{} ({:.12})", sandbox.image, sandbox.image_digest))),
        ("job", sandbox.job),
        ("age", Some(output::age(sandbox.created_ms))),
        ("memory", Some(sandbox.limits.memory.to_string())),
        ("memory used", sandbox.memory_used.map(|size| size.to_string())),
        ("cpus", Some(sandbox.limits.cpus.to_string())),
        ("disk", Some(sandbox.limits.disk.to_string())),
        ("processes", Some(sandbox.limits.processes.to_string())),
        ("snapshots hold", Some(sandbox.capabilities.snapshot_holds.to_string())),
        ("host pid", (sandbox.pid != 0).then(|| sandbox.pid.to_string())),
    ];
    output::table(fields.into_iter().filter_map(|(name, value)| Some([name.to_owned(), value?])))?;
    Ok(0)
}

pub async fn remove(ids: Vec<SandboxId>) -> Result<u8> {
    let client = connect().await?;
    let mut results = Vec::new();
    for id in &ids {
        results.push(client.remove(id).await);
    }
    Ok(report_each(results))
}

fn state_name(state: State) -> &'static str {
    match state {
        State::Running => "running",
        State::Paused => "paused",
        State::Failed => "failed",
        _ => "unknown",
    }
}
