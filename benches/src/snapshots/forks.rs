//! What a fork costs the host in memory.

use anyhow::{Result, ensure};
use dsec_protocol::ByteSize;

use super::SETTLING;
use crate::measures::idle_memory::Memory;
use crate::measures::verdict;
use crate::trainer::Trainer;

const FORKS: u16 = 32;
const TARGET_MIB: f64 = 10.0;

const SERVER: &str = r#"mkfifo /ask /answer; python3 -c "
import os, zlib
data = os.urandom(200 << 20)
while open('/ask').read():
    with open('/answer', 'w') as answer: print(zlib.crc32(data), file=answer)
" &"#;
const READ_ALL: &str = "echo >/ask; read checksum </answer; echo $checksum";

pub fn weigh(trainer: &Trainer) -> Result<()> {
    println!(
        "{FORKS} forks of a 512 MiB guest in which Python holds 200 MiB, once each has read all"
    );
    println!("of that: the fall in the whole host's free memory, while the parent lives on. File");
    println!(
        "cache, which is the store's copy, is apart. \"One more\" is what ending half frees.\n"
    );

    let parent = trainer.create(Some("debian"), ByteSize::mib(512))?;
    trainer.sh(&parent, SERVER)?;
    let (checksum, before) = (trainer.sh(&parent, READ_ALL)?, Memory::once_steady(SETTLING)?);
    let forks = trainer.call(async |client| client.fork(&parent, FORKS, false).await)?;
    for fork in &forks {
        ensure!(trainer.sh(&fork.id, READ_ALL)? == checksum, "a fork has other data");
    }
    let all = Memory::once_steady(SETTLING)?;
    forks.iter().step_by(2).try_for_each(|fork| trainer.remove(&fork.id))?;
    let half = Memory::once_steady(SETTLING)?;

    let cache = (all.file_cache - before.file_cache) / f64::from(FORKS);
    let each = (before.free - all.free) / f64::from(FORKS) - cache;
    let one_more = (half.free - all.free) / f64::from(FORKS / 2);
    println!("| MiB each | One more | File cache, each | Target |\n|--:|--:|--:|---|");
    let outcome = verdict(each <= TARGET_MIB);
    println!("| {each:.1} | {one_more:.1} | {cache:.1} | {TARGET_MIB}: {outcome} |");
    Ok(())
}
