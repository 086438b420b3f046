//! Function calls, made with the Rust client.

use super::block_on;
use super::home::Home;
use dsec_protocol::api::{FunctionCall, Run};
use dsec_protocol::{Client, Limit, Outcome, Result};

pub const SUCCESS: Outcome = Outcome::Exited { exit_code: 0 };

pub const fn limit(limit: Limit) -> Outcome {
    Outcome::Limit { limit }
}

/// It has the images `debian` and `host`.
pub fn home(settings: &str) -> Home {
    let home = Home::new();
    home.configure(settings);
    home.copy_fixture_store();
    home
}

pub fn program(language: &str, code: &str) -> FunctionCall {
    let mut call = FunctionCall::default();
    (call.language, call.code) = (Some(language.to_owned()), code.as_bytes().to_vec().into());
    call.limits.timeout_ms = 120_000;
    call
}

pub fn python(code: &str) -> FunctionCall {
    program("python", code)
}

pub async fn runs(client: &Client, call: FunctionCall) -> Result<Vec<Run>> {
    let (mut items, mut runs) = (client.call_function(call).await?, Vec::new());
    while let Some(run) = items.next().await? {
        runs.push(run);
    }
    Ok(runs)
}

impl Home {
    #[track_caller]
    pub fn call(&self, call: FunctionCall) -> Run {
        block_on(runs(&self.client(), call)).unwrap().pop().unwrap()
    }

    /// The output of a call that must succeed.
    #[track_caller]
    pub fn output(&self, call: FunctionCall) -> String {
        let run = self.call(call);
        assert_eq!(run.outcome, SUCCESS, "{}", String::from_utf8_lossy(&run.stderr));
        String::from_utf8(run.stdout.into_vec()).unwrap()
    }

    #[track_caller]
    pub fn refuses(&self, call: FunctionCall, phrase: &str) {
        let error = block_on(runs(&self.client(), call)).unwrap_err();
        assert!(error.message.contains(phrase) && !error.is_passing(), "{error:?}");
    }
}
