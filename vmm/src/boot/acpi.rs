//! The ACPI tables of a hardware-reduced machine: one with no PIT, RTC, or power management chip.

use acpi_tables::Aml;
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;

use super::dsdt;
use crate::layout;

const OEM: [u8; 6] = *b"DSEC  ";
const MODEL: [u8; 8] = *b"DSECVMM ";
const HEADER_LEN: u32 = 36;

/// The bytes to put at [`layout::ACPI_TABLES`], beginning with the root pointer.
pub fn tables(vcpus: u8) -> Vec<u8> {
    let mut image = vec![0; Rsdp::len()];
    let mut append = |table: &dyn Aml| {
        image.resize(image.len().next_multiple_of(16), 0);
        let address = layout::ACPI_TABLES + image.len() as u64;
        table.to_aml_bytes(&mut image);
        address
    };
    let dsdt = append(&table(*b"DSDT", 2, &dsdt::definitions()));
    let mut xsdt = XSDT::new(OEM, MODEL, 1);
    xsdt.add_entry(append(&fadt(dsdt)));
    xsdt.add_entry(append(&table(*b"APIC", 5, &interrupt_controllers(vcpus))));
    let xsdt = append(&xsdt);

    let mut root = Vec::new();
    Rsdp::new(OEM, xsdt).to_aml_bytes(&mut root);
    image[..root.len()].copy_from_slice(&root);
    image
}

fn table(signature: [u8; 4], revision: u8, body: &[u8]) -> Sdt {
    let mut table = Sdt::new(signature, HEADER_LEN, revision, OEM, MODEL, 1);
    table.append_slice(body);
    table
}

fn fadt(dsdt: u64) -> impl Aml {
    const NO_VGA: u16 = 1 << 2;
    const NO_CMOS_CLOCK: u16 = 1 << 5;
    let port =
        |port: u16| GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, port.into());
    let mut fadt = FADTBuilder::new(OEM, MODEL, 1)
        .dsdt_64(dsdt)
        .flag(Flags::HwReducedAcpi)
        .flag(Flags::ResetRegSup)
        // These two say that there is no such button.
        .flag(Flags::PwrButton)
        .flag(Flags::SlpButton);
    fadt.iapc_boot_arch = (NO_VGA | NO_CMOS_CLOCK).into();
    fadt.reset_reg = port(layout::RESET_PORT);
    fadt.reset_value = 1;
    fadt.sleep_control_reg = port(layout::SLEEP_PORT);
    fadt.sleep_status_reg = port(layout::SLEEP_PORT);
    fadt.finalize()
}

/// The body of the MADT.
fn interrupt_controllers(vcpus: u8) -> Vec<u8> {
    const LOCAL_APIC: u8 = 0;
    const IOAPIC: u8 = 1;
    let (no_flags, enabled, first_line) = (0u32, 1u32, 0u32);
    let mut body = [layout::LOCAL_APIC.to_le_bytes(), no_flags.to_le_bytes()].concat();
    for id in 0..vcpus {
        body.extend([[LOCAL_APIC, 8, id, id], enabled.to_le_bytes()].concat());
    }
    body.extend(
        [[IOAPIC, 12, 0, 0], layout::IOAPIC.to_le_bytes(), first_line.to_le_bytes()].concat(),
    );
    body
}
