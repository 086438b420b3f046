//! `USER[:GROUP]` as numbers, by an image's own files.

use std::io::Read;

use crate::error::unreadable;
use crate::view::View;
use crate::{Error, Result, limits};

/// The group of a user who is given as a number alone: for `COPY --chown` that number, and for `USER`
/// the user's own group.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum DefaultGroup {
    SameNumber,
    Primary,
}

pub fn resolve(image: &View, owner: &str, default: DefaultGroup) -> Result<(u32, u32)> {
    let (user, group) = owner.split_once(':').unwrap_or((owner, ""));
    let (uid, primary) = look_up(image, "/etc/passwd", user)?;
    let gid = match default {
        _ if !group.is_empty() => look_up(image, "/etc/group", group)?.0,
        DefaultGroup::SameNumber if user.parse() == Ok(uid) => uid,
        _ => primary.unwrap_or(0),
    };
    Ok((uid, gid))
}

/// The number of the entry that has this name or number, and the number that follows it.
fn look_up(image: &View, path: &str, wanted: &str) -> Result<(u32, Option<u32>)> {
    let mut bytes = Vec::new();
    if let Some((_, file)) = image.find(path.as_bytes()) {
        let mut file = image.open(file.place())?.take(limits::MANIFEST_BYTES);
        file.read_to_end(&mut bytes).map_err(unreadable)?;
    }
    let listed = String::from_utf8_lossy(&bytes).lines().find_map(|line| {
        let [name, _, id, rest @ ..] = &line.split(':').collect::<Vec<_>>()[..] else {
            return None;
        };
        let numbers = (id.parse().ok()?, rest.first().and_then(|it| it.parse().ok()));
        [name, id].contains(&&wanted).then_some(numbers)
    });
    let unlisted = if wanted == "root" { Some(0) } else { wanted.parse().ok() };
    listed.or(unlisted.map(|id| (id, None))).ok_or_else(|| {
        Error::Invalid(format!("{wanted:?} is not in the image's {path}; add it, or give a number"))
    })
}
