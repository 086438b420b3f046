//! Who is compared with whom, and the targets.

use std::env;
use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};

use crate::contenders::{Bubblewrap, Contender, Dsec, Kind, Qemu, Runc, Spares};
use crate::host::{self, Settling};
use crate::measures::{first_output, idle_memory, page_cache};

/// The most of runc's time that a container may take.
const CONTAINER_TARGET: f64 = 0.3;
/// The most of QEMU's time that a microVM may take.
const MICROVM_TARGET: f64 = 0.25;

pub fn containers(dsec: &Path, samples: u32, idle: u32) -> Result<()> {
    println!("## Containers\n\n{}\n", host::describe()?);
    let settling = Settling { window: Duration::from_millis(50), attempts: 10 };
    let mut prepared = Dsec::new(dsec, Kind::Container, Spares::Default)?;
    let mut unprepared = Dsec::new(dsec, Kind::Container, Spares::None)?;
    let (mut runc, mut bubblewrap) = (Runc::new()?, Bubblewrap::new()?);

    let all: &mut [&mut dyn Contender] =
        &mut [&mut runc, &mut bubblewrap, &mut prepared, &mut unprepared];
    first_output::compare(all, samples, CONTAINER_TARGET, settling)?;
    idle_memory::compare(all, idle, settling)
}

pub fn microvms(dsec: &Path, samples: u32, idle: u32) -> Result<()> {
    println!("## MicroVMs\n\n{}\n", host::describe()?);
    let path_in =
        |name| env::var_os(name).with_context(|| format!("{name} is unset; use ./dev bench"));
    let (kernel, debian_store) = (path_in("DSEC_KERNEL")?, path_in("DSEC_TEST_STORE")?);
    let settling = Settling { window: Duration::from_millis(250), attempts: 40 };
    let mut prepared = Dsec::new(dsec, Kind::Microvm, Spares::Default)?;
    prepared.start_from_store(debian_store.as_ref())?;
    let mut unprepared = Dsec::new(dsec, Kind::Microvm, Spares::None)?;
    let mut qemu = Qemu::new(kernel.as_ref())?;

    let all: &mut [&mut dyn Contender] = &mut [&mut qemu, &mut prepared, &mut unprepared];
    first_output::compare(all, samples, MICROVM_TARGET, settling)?;
    idle_memory::compare(all, idle, settling)?;
    page_cache::measure(&prepared)
}
