//! `dsec snapshot`, `fork`, `rollback`, `pause` and `resume`.

use dsec_protocol::api::{Snapshot, State};
use dsec_protocol::{Client, Result, SandboxId};
use tokio::task::JoinSet;

use super::report_each;
use crate::arguments::{Selection, SnapshotCommand, SnapshotOptions};
use crate::connect::connect;
use crate::output;

pub async fn snapshot(options: SnapshotOptions) -> Result<u8> {
    let client = connect().await?;
    if let Some(id) = options.id {
        output::line(client.snapshot(&id).await?.id)?;
    }
    match options.command {
        Some(SnapshotCommand::Ls(format)) if format.json => {
            output::json(&client.snapshots().await?)?
        }
        Some(SnapshotCommand::Ls(_)) => {
            let header =
                ["ID", "SANDBOX", "KIND", "IMAGE", "ADDED", "AGE", "JOB"].map(String::from);
            let row = |Snapshot { id, sandbox, kind, image, job, size, created_ms, .. }| {
                let age = output::age(created_ms);
                [
                    id,
                    format!("{sandbox}"),
                    format!("{kind}"),
                    image,
                    format!("{size}"),
                    age,
                    job.unwrap_or_default(),
                ]
            };
            output::table(
                [header].into_iter().chain(client.snapshots().await?.into_iter().map(row)),
            )?;
        }
        Some(SnapshotCommand::Rm { ids }) => {
            let mut results = Vec::new();
            for id in &ids {
                results.push(client.remove_snapshot(id).await);
            }
            return Ok(report_each(results));
        }
        None => {}
    }
    Ok(0)
}

pub async fn fork(id: SandboxId, count: u16, files_only: bool) -> Result<u8> {
    let children = connect().await?.fork(&id, count, files_only).await?;
    children.iter().try_for_each(|child| output::line(&child.id)).map(|()| 0)
}

pub async fn roll_back(id: SandboxId, snapshot: String, files_only: bool) -> Result<u8> {
    connect().await?.roll_back(&id, &snapshot, files_only).await.map(|()| 0)
}

pub async fn pause(selection: Selection) -> Result<u8> {
    for_each(selection, |client, id| async move { client.pause(&id).await }).await
}

pub async fn resume(selection: Selection) -> Result<u8> {
    for_each(selection, |client, id| async move { client.resume(&id).await }).await
}

async fn for_each<F>(
    Selection { mut ids, job }: Selection,
    act: impl Fn(Client, SandboxId) -> F,
) -> Result<u8>
where
    F: Future<Output = Result<()>> + Send + 'static,
{
    let client = connect().await?;
    if let Some(job) = job {
        let mut sandboxes = client.list().await?;
        sandboxes.retain(|it| it.job.as_ref() == Some(&job) && it.state != State::Failed);
        if sandboxes.is_empty() {
            output::note(format!("job {job:?} has no sandboxes"));
        }
        ids.extend(sandboxes.into_iter().map(|sandbox| sandbox.id));
    }
    let calls: JoinSet<_> = ids.into_iter().map(|id| act(client.clone(), id)).collect();
    Ok(report_each(calls.join_all().await))
}
