//! The devices that a guest cannot find by probing, described in AML.

use acpi_tables::Aml;
use acpi_tables::aml::{
    AddressSpace, AddressSpaceCacheable, Device, EISAName, IO, Interrupt, Method, Name, Notify,
    Package, Path, ResourceTemplate, ZERO,
};

use crate::layout::{self, PCI_BARS, SERIAL_PORTS};

const GENERATION_ID: &str = "\\_SB_.VGEN";

pub fn definitions() -> Vec<u8> {
    let mut aml = Vec::new();
    pci_root(&mut aml);
    serial_port(&mut aml);
    generation_id(&mut aml);
    generation_id_interrupt(&mut aml);
    name("_S5_", &Package::new(vec![&layout::SLEEP_TYPE_OFF])).to_aml_bytes(&mut aml);
    aml
}

fn pci_root(aml: &mut Vec<u8>) {
    let buses = AddressSpace::new_bus_number(0u16, 0);
    let ports = IO::new(layout::PCI_ADDRESS_PORT, layout::PCI_ADDRESS_PORT, 1, 8);
    let uncached = AddressSpaceCacheable::NotCacheable;
    let bars = AddressSpace::new_memory(uncached, true, PCI_BARS.start, PCI_BARS.end - 1, None);
    let id = name("_HID", &EISAName::new("PNP0A03"));
    let resources = resources(vec![&buses, &ports, &bars]);
    Device::new("\\_SB_.PCI0".into(), vec![&id, &name("_UID", &ZERO), &resources])
        .to_aml_bytes(aml);
}

fn serial_port(aml: &mut Vec<u8>) {
    let ports = IO::new(SERIAL_PORTS.start, SERIAL_PORTS.start, 1, 8);
    let id = name("_HID", &EISAName::new("PNP0501"));
    let resources = resources(vec![&ports, &rising_edge(layout::SERIAL_IRQ)]);
    Device::new("\\_SB_.COM1".into(), vec![&id, &resources]).to_aml_bytes(aml);
}

fn generation_id(aml: &mut Vec<u8>) {
    let ids = [name("_HID", &"VMGENCTR"), name("_CID", &"VM_Gen_Counter")];
    let address = name("ADDR", &Package::new(vec![&layout::GENERATION_ID, &ZERO]));
    Device::new(GENERATION_ID.into(), vec![&ids[0], &ids[1], &address]).to_aml_bytes(aml);
}

/// A generic event device, which is how hardware-reduced ACPI turns an interrupt into a `Notify`.
fn generation_id_interrupt(aml: &mut Vec<u8>) {
    const CHANGED: u8 = 0x80;
    let target = Path::new(GENERATION_ID);
    let notify = Notify::new(&target, &CHANGED);
    let handler = Method::new("_EVT".into(), 1, true, vec![&notify]);
    let resources = resources(vec![&rising_edge(layout::GENERATION_ID_IRQ)]);
    let id = name("_HID", &"ACPI0013");
    Device::new("\\_SB_.GED0".into(), vec![&id, &resources, &handler]).to_aml_bytes(aml);
}

fn name(name: &str, value: &dyn Aml) -> Name {
    Name::new(name.into(), value)
}

fn resources(resources: Vec<&dyn Aml>) -> Name {
    name("_CRS", &ResourceTemplate::new(resources))
}

fn rising_edge(line: u32) -> Interrupt {
    let (consumer, edge, active_low, shared) = (true, true, false, false);
    Interrupt::new(consumer, edge, active_low, shared, line)
}
