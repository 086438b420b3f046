//! `dsec run` and `dsec exec`.

use dsec_protocol::{Client, Error, Result, SandboxId};
use tokio::task::JoinSet;

use super::sandboxes::create_all;
use crate::arguments::{CommandOptions, Context, SandboxOptions};
use crate::connect::connect;
use crate::session::{self, Delivery};

pub async fn exec(id: SandboxId, context: Context, options: CommandOptions) -> Result<u8> {
    let delivery = if options.json { Delivery::Collected } else { Delivery::Streamed };
    Ok(match connect().await {
        Ok(client) => session::run(&client, &id, options.into_command(context), delivery).await,
        Err(error) => not_started(error, delivery),
    })
}

pub async fn run(sandbox: SandboxOptions, options: CommandOptions) -> Result<u8> {
    let delivery = match (options.json, sandbox.count) {
        (true, _) => Delivery::Collected,
        (false, 1) => Delivery::Streamed,
        (false, _) => Delivery::Lines,
    };
    let prepare = async {
        if sandbox.count > 1 && options.interactive {
            return Err(Error::invalid("-i cannot feed several sandboxes; leave out -i or -n"));
        }
        let command = options.into_command(Context::default());
        command.validate()?;
        let client = connect().await?;
        // They go with this connection, so they cannot outlive even a killed `dsec run`.
        let ids = create_all(&client, sandbox, true).await?;
        Ok((client, ids, command))
    };
    let (client, ids, command): (Client, _, _) = match prepare.await {
        Ok(prepared) => prepared,
        Err(error) => return Ok(not_started(error, delivery)),
    };

    let mut sessions = JoinSet::new();
    for id in ids {
        let (client, command) = (client.clone(), command.clone());
        sessions.spawn(async move {
            let code = session::run(&client, &id, command, delivery).await;
            let _ = client.remove(&id).await;
            code
        });
    }
    // A failure of the platform must not hide behind another sandbox's exit code.
    let codes = sessions.join_all().await;
    Ok(codes.into_iter().max_by_key(|code| (*code == crate::FAILED, *code)).unwrap_or(0))
}

fn not_started(error: Error, delivery: Delivery) -> u8 {
    session::conclude(Err(error), (delivery == Delivery::Collected).then(Default::default))
}
