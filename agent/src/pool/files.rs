//! A run's files. They are put in before it starts, and taken out once all its processes have ended.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use dsec_protocol::api::{Files, FunctionCall};
use rustix::fs::{
    AtFlags, Gid, Mode, OFlags, ResolveFlags, Uid, chownat, mkdirat, openat, openat2,
};
use rustix::io::Errno;

use super::cell::WORK;

/// Any of them may be a script, or what a compiler has made.
const MODE: Mode = Mode::from_raw_mode(0o755);

pub fn put(scratch: &OwnedFd, user: u32, name: &str, content: &[u8]) -> io::Result<()> {
    let give = |path: &Path| {
        chownat(
            scratch,
            path,
            Some(Uid::from_raw(user)),
            Some(Gid::from_raw(user)),
            AtFlags::empty(),
        )
    };
    let (mut path, name) = (PathBuf::from(WORK), Path::new(name));
    for parent in name.parent().into_iter().flat_map(Path::components) {
        path.push(parent);
        match mkdirat(scratch, &path, MODE) {
            Err(Errno::EXIST) => {}
            made => made.and_then(|()| give(&path))?,
        }
    }
    path.push(name.file_name().unwrap_or_default());
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC | OFlags::CLOEXEC;
    File::from(openat(scratch, &path, flags, MODE)?).write_all(content)?;
    Ok(give(&path)?)
}

/// The regular files among `wanted`, or else among all that are not as `given`. `None` if they are too large or too many.
pub fn take(scratch: &OwnedFd, wanted: Option<Vec<String>>, given: &Files) -> Option<Files> {
    let unchanged = wanted.is_none().then_some(given);
    let (mut files, mut room) = (Files::new(), FunctionCall::MAX_FETCHED.0);
    for name in wanted.or_else(|| list(scratch))? {
        // A link may lead anywhere among the run's own files, and nowhere else.
        let flags = OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = openat2(
            scratch,
            Path::new(WORK).join(&name),
            flags,
            Mode::empty(),
            ResolveFlags::BENEATH,
        );
        let Ok(mut file) = file.map(File::from) else { continue };
        let Some(stat) = file.metadata().ok().filter(fs::Metadata::is_file) else { continue };
        let earlier = unchanged.and_then(|given| given.get(&name));
        let mut content = Vec::new();
        if stat.len() > room.max(earlier.map_or(0, |it| it.len() as u64)) {
            return None;
        }
        file.read_to_end(&mut content).ok()?;
        if earlier.is_some_and(|earlier| **earlier == content) {
            continue;
        }
        room = room.checked_sub(stat.len() + name.len() as u64)?;
        files.insert(name, content.into());
    }
    Some(files)
}

fn list(scratch: &OwnedFd) -> Option<Vec<String>> {
    let root = PathBuf::from(format!("/proc/self/fd/{}/{WORK}", scratch.as_raw_fd()));
    let (mut names, mut pending) = (Vec::new(), Vec::new());
    pending.extend(root.symlink_metadata().is_ok_and(|it| it.is_dir()).then(|| root.clone()));
    while let Some(directory) = pending.pop() {
        for entry in fs::read_dir(directory).ok()?.flatten() {
            pending.extend(entry.file_type().is_ok_and(|it| it.is_dir()).then(|| entry.path()));
            names.extend(entry.path().strip_prefix(&root).ok()?.to_str().map(str::to_owned));
            if names.len() + pending.len() > FunctionCall::MAX_ITEMS {
                return None;
            }
        }
    }
    Some(names)
}
