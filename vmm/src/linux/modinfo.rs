//! The `.modinfo` section of a module: `key=value` strings, each ended by a NUL.

use super::field;

// Offsets in a 64-bit ELF file's header, and in a section's header.
const SECTION_TABLE: usize = 0x28;
const SECTION_COUNT: usize = 0x3c;
const NAMES_SECTION: usize = 0x3e;
const SECTION_HEADER_SIZE: usize = 64;
const SECTION_OFFSET: usize = 0x18;
const SECTION_SIZE: usize = 0x20;

/// What a module says about itself.
pub struct Modinfo<'a>(&'a [u8]);

impl<'a> Modinfo<'a> {
    /// Finds the section, or `None` if `elf` isn't a module.
    pub fn of(elf: &'a [u8]) -> Option<Self> {
        let half = |at| field(elf, at).map(u16::from_le_bytes).map(usize::from);
        let long = |bytes, at| usize::try_from(u64::from_le_bytes(field(bytes, at)?)).ok();
        let contents =
            |header| elf.get(long(header, SECTION_OFFSET)?..)?.get(..long(header, SECTION_SIZE)?);

        let table = elf.get(long(elf, SECTION_TABLE)?..)?;
        let mut headers = table.chunks_exact(SECTION_HEADER_SIZE).take(half(SECTION_COUNT)?);
        let names = contents(headers.clone().nth(half(NAMES_SECTION)?)?)?;
        let name = |header| names.get(u32::from_le_bytes(field(header, 0)?) as usize..);
        let header =
            headers.find(|header| name(header).is_some_and(|n| n.starts_with(b".modinfo\0")))?;
        contents(header).map(Self)
    }

    /// The modules whose symbols this one uses.
    pub fn dependencies(&self) -> impl Iterator<Item = &'a str> {
        self.values("depends=").flat_map(|list| list.split(',')).filter(|name| !name.is_empty())
    }

    /// The modules or aliases that this one wants loaded first, though it uses no symbol of theirs.
    pub fn soft_dependencies(&self) -> impl Iterator<Item = &'a str> {
        self.values("softdep=").flat_map(|list| {
            let before = list.split_whitespace().skip_while(|word| *word != "pre:").skip(1);
            before.take_while(|word| *word != "post:")
        })
    }

    fn values(&self, prefix: &'static str) -> impl Iterator<Item = &'a str> {
        let entries = self.0.split(|byte| *byte == 0);
        entries.filter_map(move |entry| str::from_utf8(entry).ok()?.strip_prefix(prefix))
    }
}

/// A module that has nothing but this `.modinfo`.
#[cfg(test)]
pub fn module_with(modinfo: &str) -> Vec<u8> {
    let mut elf = vec![0; 3 * SECTION_HEADER_SIZE];
    elf[..4].copy_from_slice(super::ELF_MAGIC);
    elf[SECTION_TABLE] = 64;
    elf[SECTION_COUNT] = 2;
    for (header, name, contents) in [(64, 0, "\0.modinfo\0"), (128, 1, modinfo)] {
        let offset = elf.len();
        elf[header] = name;
        elf[header + SECTION_OFFSET..][..8].copy_from_slice(&offset.to_le_bytes());
        elf[header + SECTION_SIZE..][..8].copy_from_slice(&contents.len().to_le_bytes());
        elf.extend(contents.bytes());
    }
    elf
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_what_must_be_loaded_first() {
        let elf =
            module_with("license=GPL\0softdep=pre: c d post: e\0softdep=post: f\0depends=a,b\0");
        let modinfo = Modinfo::of(&elf).unwrap();
        assert!(modinfo.dependencies().eq(["a", "b"]));
        assert!(modinfo.soft_dependencies().eq(["c", "d"]));
    }

    #[test]
    fn a_cut_module_has_none() {
        let elf = module_with("depends=\0");
        assert!((0..elf.len()).all(|length| Modinfo::of(&elf[..length]).is_none()));
    }
}
