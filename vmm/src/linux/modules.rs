//! Which modules to load, and in what order.
//!
//! `modules.dep` is written when a kernel is installed, so a package that was only unpacked has
//! none. Every kernel ships `modules.order` and `modules.builtin`, and the modules tell the rest.

use std::collections::{HashMap, HashSet};
use std::path::{Path, PathBuf};
use std::{fs, io};

use super::modinfo::Modinfo;
use super::{Error, compression};

/// A kernel module, ready for `init_module`.
#[derive(Clone)]
pub struct Module {
    /// Its name, with underscores for hyphens, as the kernel spells it.
    pub name: String,
    /// The uncompressed ELF file.
    pub bytes: Vec<u8>,
}

/// Reads the modules `names` and all that they need from `directory`, each after its needs.
pub fn load_order(directory: &Path, names: &[&str]) -> Result<Vec<Module>, Error> {
    with_resolver(directory, |mut resolver| {
        names.iter().try_for_each(|name| resolver.require(name))?;
        Ok(resolver.ordered)
    })
}

/// Fails unless each of `names` is built in, or has a file under `directory`.
pub fn check(directory: &Path, names: &[&str]) -> Result<(), Error> {
    with_resolver(directory, |resolver| {
        let lacks =
            |name: &String| !resolver.provided.contains(name) && resolver.file_of(name).is_none();
        let missing = names.iter().map(|name| canonical(name)).find(lacks);
        missing.map_or(Ok(()), |name| {
            Err(Error::MissingModule { name, directory: directory.to_owned() })
        })
    })
}

fn with_resolver<T>(
    directory: &Path,
    work: impl FnOnce(Resolver<'_>) -> Result<T, Error>,
) -> Result<T, Error> {
    let list = |name| {
        let path = directory.join(name);
        fs::read_to_string(&path).map_err(Error::reading(&path))
    };
    let (loadable, built_in) = (list("modules.order")?, list("modules.builtin")?);
    work(Resolver {
        directory,
        loadable: loadable.lines().map(|path| (name_at(path), path)).collect(),
        provided: built_in.lines().map(name_at).collect(),
        ordered: Vec::new(),
    })
}

struct Resolver<'a> {
    directory: &'a Path,
    /// The path of each module under `directory`, without the suffix of its compression.
    loadable: HashMap<String, &'a str>,
    /// What is built in, or has been taken up already.
    provided: HashSet<String>,
    ordered: Vec<Module>,
}

impl Resolver<'_> {
    fn require(&mut self, name: &str) -> Result<(), Error> {
        let name = canonical(name);
        if !self.provided.insert(name.clone()) {
            return Ok(());
        }
        let Some(path) = self.file_of(&name) else {
            return Err(Error::MissingModule { name, directory: self.directory.to_owned() });
        };
        let mut bytes = Vec::new();
        fs::read(&path)
            .and_then(|packed| compression::unpack(&packed, &mut bytes))
            .map_err(Error::reading(&path))?;
        let modinfo = Modinfo::of(&bytes)
            .ok_or_else(|| Error::reading(&path)(io::Error::other("not a kernel module")))?;

        modinfo.soft_dependencies().try_for_each(|alias| self.prefer(alias))?;
        modinfo.dependencies().try_for_each(|dependency| self.require(dependency))?;
        self.ordered.push(Module { name, bytes });
        Ok(())
    }

    /// Takes up a soft dependency if the kernel has it.
    ///
    /// File systems name their checksum this way. Of its implementations only the generic one is
    /// sure to load, whatever the guest's CPU.
    fn prefer(&mut self, alias: &str) -> Result<(), Error> {
        let name = canonical(alias.strip_prefix("crypto-").unwrap_or(alias));
        let candidates = [format!("{name}_generic"), name];
        let found = candidates.iter().find(|name| self.file_of(name).is_some());
        found.map_or(Ok(()), |name| self.require(name))
    }

    fn file_of(&self, name: &str) -> Option<PathBuf> {
        let (stem, _) = self.loadable.get(name)?.rsplit_once(".ko")?;
        let paths = ["", ".xz", ".zst", ".gz"].iter().map(|suffix| format!("{stem}.ko{suffix}"));
        paths.map(|path| self.directory.join(path)).find(|path| path.exists())
    }
}

fn name_at(path: &str) -> String {
    let file = path.rsplit('/').next().unwrap_or(path);
    canonical(file.split('.').next().unwrap_or(file))
}

fn canonical(name: &str) -> String {
    name.replace('-', "_")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::linux::modinfo::module_with;

    fn resolve(names: &[&str]) -> Result<Vec<String>, Error> {
        let directory = tempfile::tempdir().unwrap();
        let mut order = String::from("kernel/in_another_package.ko\n");
        fs::create_dir(directory.path().join("kernel")).unwrap();
        for (name, modinfo) in [
            ("erofs", "depends=libcrc32c,ext4\0"),
            ("libcrc32c", "softdep=pre: crc32c unknown\0depends=\0"),
            ("crc32c_generic", ""),
            ("crc32c-intel", ""),
            ("chicken", "depends=egg\0"),
            ("egg", "softdep=pre: chicken\0"),
        ] {
            order += &format!("kernel/{name}.ko\n");
            let packed = zstd::encode_all(&module_with(modinfo)[..], 1).unwrap();
            fs::write(directory.path().join(format!("kernel/{name}.ko.zst")), packed).unwrap();
        }
        fs::write(directory.path().join("modules.order"), order).unwrap();
        fs::write(directory.path().join("modules.builtin"), "kernel/fs/ext4/ext4.ko\n").unwrap();
        Ok(load_order(directory.path(), names)?.into_iter().map(|module| module.name).collect())
    }

    #[test]
    fn each_module_comes_once_and_after_its_needs() {
        let order = resolve(&["erofs", "libcrc32c"]).unwrap();
        assert_eq!(order, ["crc32c_generic", "libcrc32c", "erofs"]);
    }

    #[test]
    fn what_is_built_in_is_left_out() {
        assert!(resolve(&["ext4"]).unwrap().is_empty());
    }

    #[test]
    fn hyphens_and_underscores_are_alike() {
        assert_eq!(resolve(&["crc32c-intel", "crc32c_intel"]).unwrap(), ["crc32c_intel"]);
    }

    #[test]
    fn a_cycle_ends() {
        assert_eq!(resolve(&["chicken"]).unwrap(), ["egg", "chicken"]);
    }

    #[test]
    fn a_missing_module_is_named() {
        for name in ["unknown", "in_another_package"] {
            assert!(resolve(&[name]).unwrap_err().to_string().contains(name));
        }
    }
}
