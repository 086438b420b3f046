//! A scratch store, and ways to look at its images as a sandbox would.

pub mod layout;
pub mod tarball;

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::atomic::AtomicBool;

use dsec_layerfs::{Error, ErrorKind, Image, Result, Store};
use tempfile::TempDir;

use self::layout::Layout;
use self::tarball::Tarball;

/// Lists a tree with everything that an import must keep.
pub const DESCRIBE: &str = r"
    find . ! -type d -printf '%p %y %m %U:%G %n %s %T@ %l\n' -o -printf '%p %m %U:%G %T@\n' | sort | cat -v
    find . -type f -print0 | sort -z | xargs -0 cksum | cat -v
    find . -type b,c -print0 | sort -z | xargs -0r stat -c '%n %t:%T'";

pub struct Fixture {
    pub store: Store,
    dir: TempDir,
}

impl Fixture {
    pub fn new() -> Self {
        let dir = TempDir::new().unwrap();
        Self { store: Store::open(&dir.path().join("store")).unwrap(), dir }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn write(&self, name: &str, bytes: impl AsRef<[u8]>) {
        fs::write(self.path(name), bytes).unwrap();
    }

    /// Runs a script in the fixture's directory. Its mounts end with it.
    pub fn sh(&self, script: &str) -> String {
        let output = Command::new("unshare")
            .args(["--mount", "bash", "-euo", "pipefail", "-c", script])
            .env("LC_ALL", "C")
            .current_dir(&self.dir)
            .output()
            .unwrap();
        assert!(output.status.success(), "{script}\n{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    pub fn try_import(&self, source: &str, name: &str) -> Result<Image> {
        self.store.import(&self.path(source), &name.parse()?, &AtomicBool::new(false))
    }

    /// Imports `source` under its own name, and checks every layer.
    pub fn import(&self, source: &str) -> Image {
        let image = self.try_import(source, source).unwrap();
        self.fsck(&image);
        image
    }

    pub fn import_layers(&self, layers: &[Tarball]) -> Image {
        let layout = Layout::new(self.path("layers"));
        layout.index(&[layout.image("amd64", layers)]);
        self.import("layers")
    }

    /// Asserts that importing `source` is refused in these words, and leaves nothing behind.
    #[track_caller]
    pub fn assert_refused(&self, source: &str, words: &str) {
        assert_error(self.try_import(source, "refused"), ErrorKind::Invalid, words);
        assert_eq!(contents(&self.store), [""; 0]);
    }

    pub fn fsck(&self, image: &Image) {
        for (layer, file) in image.layers.iter().zip(self.open_layers(image)) {
            assert_eq!((file.metadata().unwrap().len(), layer.size % 4096), (layer.size, 0));
            assert_eq!(self.sh(&format!("fsck.erofs {} 2>&1", path_of(&file))), "");
        }
    }

    /// Runs a script at the root of the image's layers, stacked by overlayfs.
    pub fn inside(&self, image: &Image, script: &str) -> String {
        let files = self.open_layers(image);
        let mut setup =
            "mkdir -p mnt; mount -t tmpfs none mnt; cd mnt; mkdir none root\n".to_owned();
        let mut lower = "none".to_owned();
        for (n, file) in files.iter().enumerate() {
            setup += &format!("mkdir {n}; mount -t erofs -o ro,loop {} {n}\n", path_of(file));
            lower = format!("{n}:{lower}");
        }
        self.sh(&format!(
            "{setup}mount -t overlay -o lowerdir={lower} none root; cd root\n{script}"
        ))
    }

    /// Each file as `path=content`, and each empty directory and symlink by its path.
    pub fn leaves(&self, image: &Image) -> String {
        let script = r"find . -mindepth 1 -type f -printf '%P=' -exec cat {} \; -printf '\n' \
            -o \( ! -type d -o -empty \) -printf '%P\n' | sort | xargs";
        self.inside(image, script).trim().to_owned()
    }

    fn open_layers(&self, image: &Image) -> Vec<File> {
        image.layers.iter().map(|layer| self.store.layer_file(layer).unwrap()).collect()
    }
}

/// A path by which a child process reaches a file of ours.
pub fn path_of(file: &File) -> String {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd())
}

/// The files in a store that has been written to, and whatever is left in its staging area.
pub fn contents(store: &Store) -> Vec<String> {
    let output = Command::new("find")
        .args([".", "-mindepth", "2", "(", "-type", "f", "-o", "-path", "./staging/*", ")"])
        .current_dir(store.root())
        .output()
        .unwrap();
    String::from_utf8(output.stdout).unwrap().lines().map(String::from).collect()
}

#[track_caller]
pub fn assert_error<T: std::fmt::Debug>(result: Result<T, Error>, kind: ErrorKind, words: &str) {
    let error = result.unwrap_err();
    assert!(error.kind() == kind && error.to_string().contains(words), "{error:?}");
}

pub fn noise(seed: u64, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

/// A small file system that is in no mount table, and goes when it is dropped.
pub struct SmallDisk(File);

impl SmallDisk {
    pub fn new(size: &str) -> Self {
        use rustix::mount::*;
        let tmpfs = fsopen("tmpfs", FsOpenFlags::FSOPEN_CLOEXEC).unwrap();
        fsconfig_set_string(&tmpfs, "size", size).unwrap();
        fsconfig_create(&tmpfs).unwrap();
        Self(
            fsmount(&tmpfs, FsMountFlags::FSMOUNT_CLOEXEC, MountAttrFlags::empty()).unwrap().into(),
        )
    }

    pub fn path(&self) -> PathBuf {
        Path::new(&path_of(&self.0)).to_owned()
    }
}
