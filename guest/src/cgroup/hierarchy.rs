//! Where this process's own cgroups are mounted.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::Controller;

/// This process's directory in each hierarchy that is mounted.
#[derive(Debug, PartialEq, Eq)]
pub struct Own {
    pub unified: Option<PathBuf>,
    pub v1: BTreeMap<Controller, PathBuf>,
}

impl Own {
    pub fn find() -> io::Result<Self> {
        let mounts = fs::read("/proc/self/mountinfo")?;
        Ok(Self::parse(
            &String::from_utf8_lossy(&mounts),
            &fs::read_to_string("/proc/self/cgroup")?,
        ))
    }

    fn parse(mounts: &str, membership: &str) -> Self {
        // In /proc/self/cgroup, v2 is the hierarchy whose list of controllers is empty.
        let directory = |kind: &str, controller: &str| {
            let lists = |list: &str| list.split(',').any(|name| name == controller);
            let path = membership.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(':')?;
                lists(controllers).then_some(Path::new(path))
            })?;
            mounts.lines().rev().find_map(|line| {
                let (mount, filesystem) = line.split_once(" - ")?;
                let (mut mount, mut filesystem) = (mount.split(' '), filesystem.split(' '));
                if filesystem.next()? != kind
                    || !(controller.is_empty() || lists(filesystem.nth(1)?))
                {
                    return None;
                }
                let (root, point) = (unescape(mount.nth(3)?), unescape(mount.next()?));
                Some(point.join(path.strip_prefix(root).ok()?))
            })
        };
        let on_v1 = |it: Controller| Some((it, directory("cgroup", it.name())?));
        Self {
            unified: directory("cgroup2", ""),
            v1: Controller::ALL.into_iter().filter_map(on_v1).collect(),
        }
    }

    /// The controllers that must come from v2.
    pub fn wanted_on_v2(&self) -> Vec<&'static str> {
        Controller::ALL
            .into_iter()
            .filter(|it| !self.v1.contains_key(it))
            .map(Controller::name)
            .collect()
    }

    /// Fails, with the cure, if a controller is in neither hierarchy.
    pub fn check(&self) -> io::Result<()> {
        let listed =
            self.unified.as_ref().map(|path| fs::read_to_string(path.join("cgroup.controllers")));
        let offered = listed.transpose()?.unwrap_or_default();
        let mut missing = self.wanted_on_v2();
        missing.retain(|name| !offered.split_whitespace().any(|it| it == *name));
        if missing.is_empty() {
            return Ok(());
        }
        Err(io::Error::other(format!(
            "this process's cgroup lacks these controllers: {}; start the daemon with \
             `systemd-run --scope -p Delegate=yes dsec daemon`, or mount them",
            missing.join(", ")
        )))
    }
}

fn unescape(path: &str) -> PathBuf {
    path.replace("\\040", " ").replace("\\011", "\t").replace("\\134", "\\").into()
}

/// Which version of cgroups limits will use, or why there can be none.
pub fn describe() -> io::Result<&'static str> {
    let own = Own::find()?;
    own.check()?;
    Ok(if own.v1.is_empty() { "v2" } else { "v1" })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_hybrid_host_has_its_controllers_on_v1() {
        let mounts = "\
            1 0 0:1 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset\n\
            2 0 0:2 / /sys/fs/cgroup/cpu,cpuacct rw shared:3 - cgroup cgroup rw,cpu,cpuacct\n\
            3 0 0:3 /outer /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory\n\
            4 0 0:4 / /my\\040unified rw - cgroup2 cgroup2 rw\n";
        let own = Own::parse(mounts, "3:cpuset:/x\n2:cpu,cpuacct:/a\n1:memory:/outer/b:c\n0::/d\n");
        let v1 = BTreeMap::from([
            (Controller::Cpu, "/sys/fs/cgroup/cpu,cpuacct/a".into()),
            (Controller::Memory, "/sys/fs/cgroup/memory/b:c".into()),
        ]);
        assert_eq!(own, Own { unified: Some("/my unified/d".into()), v1 });
        assert_eq!(own.wanted_on_v2(), ["pids"]);
    }
}
