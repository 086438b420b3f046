//! What an ELF file needs in order to load, found without running it.

use std::fs::File;
use std::path::{Path, PathBuf};

use elf::ElfStream;
use elf::abi::{DT_NEEDED, DT_RPATH, DT_RUNPATH, EM_X86_64};
use elf::endian::LittleEndian;

/// The loader's built-in search path on Debian and on Fedora. The image has no `ld.so.cache`.
const LIBRARY_DIRS: [&str; 6] = [
    "/lib/x86_64-linux-gnu",
    "/usr/lib/x86_64-linux-gnu",
    "/lib64",
    "/usr/lib64",
    "/lib",
    "/usr/lib",
];

#[derive(Default)]
pub struct Needs {
    pub loader: Option<PathBuf>,
    pub libraries: Vec<String>,
    pub run_path: Vec<PathBuf>,
}

/// `None` for anything but a dynamically linked program or library.
pub fn needs(file: &File, path: &Path) -> Option<Needs> {
    let mut elf = parse(file)?;
    let mut needs = Needs::default();
    if let Some(&section) = elf.section_header_by_name(".interp").ok()? {
        let (text, _) = elf.section_data(&section).ok()?;
        needs.loader = Some(str::from_utf8(text).ok()?.trim_end_matches('\0').into());
    }
    let dynamic: Vec<_> = elf.dynamic().ok()??.iter().collect();
    let strings = *elf.section_header_by_name(".dynstr").ok()??;
    let strings = elf.section_data_as_strtab(&strings).ok()?;
    let origin = path.parent()?.to_str()?;
    for entry in dynamic {
        let text = || strings.get(entry.d_val().try_into().ok()?).ok();
        match entry.d_tag {
            DT_NEEDED => needs.libraries.push(text()?.to_owned()),
            DT_RPATH | DT_RUNPATH => {
                let dirs = text()?.replace("${ORIGIN}", origin).replace("$ORIGIN", origin);
                needs
                    .run_path
                    .extend(dirs.split(':').map(PathBuf::from).filter(|dir| dir.is_absolute()));
            }
            _ => {}
        }
    }
    Some(needs)
}

/// Like the loader, this passes over libraries for other architectures.
pub fn find(name: &str, run_path: &[PathBuf]) -> Option<PathBuf> {
    let dirs = run_path.iter().map(PathBuf::as_path).chain(LIBRARY_DIRS.map(Path::new));
    dirs.map(|dir| dir.join(name))
        .find(|path| File::open(path).is_ok_and(|file| parse(&file).is_some()))
}

fn parse(file: &File) -> Option<ElfStream<LittleEndian, &File>> {
    ElfStream::open_stream(file).ok().filter(|elf| elf.ehdr.e_machine == EM_X86_64)
}
