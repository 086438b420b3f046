//! `dsec cp`.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use dsec_protocol::{Error, Result, SandboxId};

use crate::connect::connect;

pub async fn copy(
    source: &OsStr,
    destination: &OsStr,
    key: crate::arguments::KeyOption,
) -> Result<u8> {
    match (split(source), split(destination)) {
        ((None, source), (Some(id), destination)) => {
            connect().await?.keyed(key).upload(source, &id, destination).await?
        }
        ((Some(id), source), (None, destination)) => {
            connect().await?.keyed(key).download(&id, source, destination).await?
        }
        _ => {
            return Err(Error::invalid(
                "exactly one side must be ID:PATH; start a local name that has a colon with ./",
            ));
        }
    }
    Ok(0)
}

/// `ID:` alone is the sandbox's working directory.
fn split(place: &OsStr) -> (Option<SandboxId>, &Path) {
    let in_sandbox = || {
        let colon = place.as_bytes().iter().position(|byte| *byte == b':')?;
        let (id, path) = (&place.as_bytes()[..colon], &place.as_bytes()[colon + 1..]);
        let path = if path.is_empty() { b"." } else { path };
        Some((Some(str::from_utf8(id).ok()?.parse().ok()?), Path::new(OsStr::from_bytes(path))))
    };
    in_sandbox().unwrap_or((None, Path::new(place)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_an_id_before_the_first_colon_names_a_sandbox() {
        for (place, id, path) in
            [("ab:/x:y", Some("ab"), "/x:y"), ("ab:", Some("ab"), "."), ("./ab:c", None, "./ab:c")]
        {
            let expected = (id.map(|id| id.parse().unwrap()), Path::new(path));
            assert_eq!(split(OsStr::new(place)), expected);
        }
    }
}
