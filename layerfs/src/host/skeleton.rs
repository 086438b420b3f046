//! The directories and configuration of the `host` image. None of it comes from the host.

use crate::Result;
use crate::build::LayerBuilder;
use crate::inode::{Attributes, Kind};

pub const PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

const DIRECTORIES: [(&str, u32); 12] = [
    ("dev", 0o755),
    ("home", 0o755),
    ("mnt", 0o755),
    ("opt", 0o755),
    ("proc", 0o555),
    ("root", 0o700),
    ("run", 0o755),
    ("sys", 0o555),
    ("tmp", 0o1777),
    ("usr/local/bin", 0o755),
    ("var/log", 0o755),
    ("var/tmp", 0o1777),
];

const FILES: [(&str, &str); 9] = [
    (
        "etc/passwd",
        "root:x:0:0:root:/root:/bin/sh\n\
         user:x:1000:1000:user:/home/user:/bin/sh\n\
         nobody:x:65534:65534:nobody:/nonexistent:/bin/false\n",
    ),
    ("etc/group", "root:x:0:\ntty:x:5:\nuser:x:1000:\nnogroup:x:65534:\n"),
    ("etc/nsswitch.conf", "passwd: files\ngroup: files\nhosts: files dns\n"),
    ("etc/hosts", "127.0.0.1 localhost\n::1 localhost\n"),
    ("etc/hostname", "localhost\n"),
    ("etc/resolv.conf", ""),
    ("etc/protocols", "ip 0 IP\nicmp 1 ICMP\ntcp 6 TCP\nudp 17 UDP\n"),
    ("etc/os-release", "ID=dsec\nNAME=DSec\nPRETTY_NAME=\"DSec host image\"\n"),
    (
        "etc/profile",
        "for script in /etc/profile.d/*.sh; do\n\
         \t[ -r \"$script\" ] && . \"$script\"\n\
         done\n\
         unset script\n",
    ),
];

pub fn add(layer: &mut LayerBuilder) -> Result<()> {
    for (path, mode) in DIRECTORIES {
        layer.add(path.as_bytes(), Kind::Directory, Attributes::with_mode(mode))?;
    }
    for (path, text) in FILES {
        let attributes = Attributes::with_mode(0o644);
        layer.add_file(path.as_bytes(), attributes, text.len() as u64, text.as_bytes())?;
    }
    let users_own = Attributes { uid: 1000, gid: 1000, ..Attributes::with_mode(0o755) };
    layer.add(b"home/user", Kind::Directory, users_own)?;
    layer.add(b"etc/mtab", Kind::Symlink(b"/proc/mounts".into()), Attributes::default())
}
