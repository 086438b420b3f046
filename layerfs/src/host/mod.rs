//! The built-in image `host`: this machine's shell, core utilities and Python.

mod copier;
mod libraries;
mod skeleton;

use std::path::{Path, PathBuf};
use std::{fs, iter};

use self::copier::Copier;
use crate::build::{Cancel, ImageBuilder, LayerBuilder};
use crate::inode::{Attributes, Kind};
use crate::{Error, Image, ImageConfig, ImageName, Result, Store};

const PROGRAM_DIRS: [&str; 4] = ["/usr/bin", "/bin", "/usr/sbin", "/sbin"];

/// Each is taken if the host has it.
const PROGRAMS: &str = "\
    sh bash dash coreutils [ arch b2sum base32 base64 basename cat chgrp chmod chown chroot cksum \
    comm cp csplit cut date dd df dirname du echo env expand expr factor false fmt fold groups head \
    id install join kill link ln logname ls md5sum mkdir mkfifo mknod mktemp mv nice nl nohup nproc \
    numfmt od paste printenv printf pwd readlink realpath rm rmdir seq sha1sum sha256sum sha512sum \
    shuf sleep sort split stat stty sum sync tac tail tee test timeout touch tr true truncate tsort \
    tty uname unexpand uniq unlink wc whoami yes \
    awk clear cmp diff egrep fgrep find flock free getent grep gunzip gzip hostname mount patch \
    pgrep pkill ps sed setsid tar tput umount unshare uptime which xargs zcat";

/// glibc loads this by name when a thread exits, so no ELF header lists it.
const LOADED_AT_RUN_TIME: &str = "libgcc_s.so.1";

const LOCALES: [&str; 2] = ["/usr/lib/locale/C.utf8", "/usr/lib/locale/C.UTF-8"];
const TERMINFO_DIRS: [&str; 3] = ["/lib/terminfo", "/usr/lib/terminfo", "/usr/share/terminfo"];
const TERMINALS: &str =
    "dumb linux screen screen-256color tmux-256color vt100 xterm xterm-256color";

const PYTHON: &str = "/usr/bin/python3";

/// What the administrator installed or configured, and the large parts that a sandbox cannot use.
const LEFT_OUT_OF_PYTHON: [&str; 12] = [
    "site-packages",
    "dist-packages",
    "sitecustomize",
    "config-",
    "ensurepip",
    "idlelib",
    "lib2to3",
    "test",
    "_test",
    "tkinter",
    "_tkinter",
    "turtle",
];

impl Store {
    /// The built-in image. The first call packs it, and calls made meanwhile wait for that one.
    pub fn host_image(&self) -> Result<Image> {
        let name = ImageName::host();
        if let Ok(image) = self.image(&name) {
            return Ok(image);
        }
        let _one_packer = self.lock_images()?;
        self.image(&name).or_else(|_| {
            let mut image = ImageBuilder::new(self, Cancel::never())?;
            image.add_layer(pack)?;
            Ok(Image::clone(&*image.commit(&name, config())?))
        })
    }
}

fn config() -> ImageConfig {
    let path = format!("PATH={}", skeleton::PATH);
    let has_locale = LOCALES.iter().any(|dir| Path::new(dir).is_dir());
    let env = iter::once(path).chain(has_locale.then(|| "LANG=C.UTF-8".to_owned())).collect();
    ImageConfig { env, cmd: vec!["sh".to_owned()], ..ImageConfig::default() }
}

fn pack(layer: &mut LayerBuilder) -> Result<()> {
    skeleton::add(layer)?;
    let mut copier = Copier::new(layer);
    if !copier.copy(Path::new("/bin/sh"))? {
        return Err(Error::NotFound(
            "this host has no /bin/sh under /usr or /bin to build the image \"host\" from; \
             import an image with `dsec image import`, and name it with --image"
                .to_owned(),
        ));
    }
    for dir in PROGRAM_DIRS.map(Path::new) {
        for program in PROGRAMS.split(' ') {
            copier.copy(&dir.join(program))?;
        }
    }
    copier.copy_library(LOADED_AT_RUN_TIME, &[])?;
    for dir in LOCALES {
        copier.copy_tree(Path::new(dir), &|_| true)?;
    }
    for dir in TERMINFO_DIRS.map(Path::new) {
        for terminal in TERMINALS.split(' ') {
            copier.copy(&dir.join(&terminal[..1]).join(terminal))?;
        }
    }
    if copier.copy(Path::new(PYTHON))? {
        for dir in python_library_dirs() {
            copier.copy_tree(&dir, &is_wanted_in_python)?;
        }
        layer.add(b"/usr/bin/python", Kind::Symlink(b"python3".into()), Attributes::default())?;
    }
    Ok(())
}

/// `PREFIX/bin/python3.N` has its standard library in `PREFIX/lib/python3.N`, or in `lib64`.
fn python_library_dirs() -> Vec<PathBuf> {
    let Ok(program) = fs::canonicalize(PYTHON) else { return Vec::new() };
    let (Some(prefix), Some(name)) = (program.ancestors().nth(2), program.file_name()) else {
        return Vec::new();
    };
    let dirs = ["lib", "lib64"].map(|lib| prefix.join(lib).join(name));
    dirs.into_iter().filter(|dir| dir.join("os.py").exists()).collect()
}

fn is_wanted_in_python(name: &str) -> bool {
    // Bytecode for `python -O` would double the size.
    !name.contains(".opt-") && !LEFT_OUT_OF_PYTHON.iter().any(|prefix| name.starts_with(prefix))
}
