//! The ACPI tables. Stock kernels learn of processors and virtio-mmio devices in no other way.

use acpi_tables::Aml;
use acpi_tables::aml::{Device, EISAName, IO, Interrupt, Memory32Fixed, Name, Package, ResourceTemplate};
use acpi_tables::fadt::{FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;

use super::layout::{self, DeviceSlot};

const OEM: [u8; 6] = *b"VMTOOL";
const TABLE_ID: [u8; 8] = *b"MICROVM ";
const NO_VGA: u16 = 1 << 2;
const NO_CMOS_CLOCK: u16 = 1 << 5;

/// The bytes to put at [`layout::ACPI_TABLES`], the root pointer first.
pub fn tables(cpus: u8, slots: &[DeviceSlot]) -> Vec<u8> {
    let mut bytes = vec![0; Rsdp::len()];
    let mut append = |table: &dyn Aml| {
        bytes.resize(bytes.len().next_multiple_of(16), 0);
        let address = layout::ACPI_TABLES + bytes.len() as u64;
        table.to_aml_bytes(&mut bytes);
        address
    };

    let mut fixed = FADTBuilder::new(OEM, TABLE_ID, 1).flag(Flags::HwReducedAcpi).dsdt_64(append(&devices(slots)));
    let sleep = GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, layout::SLEEP_PORT.into());
    (fixed.sleep_control_reg, fixed.sleep_status_reg) = (sleep, sleep);
    fixed.iapc_boot_arch = (NO_VGA | NO_CMOS_CLOCK).into();

    let mut controllers = MADT::new(OEM, TABLE_ID, 1, LocalInterruptController::Address(layout::LOCAL_APIC));
    controllers.add_structure(IoApic::new(0, layout::IO_APIC, 0));
    (0..cpus).for_each(|cpu| controllers.add_structure(ProcessorLocalApic::new(cpu, cpu, EnabledStatus::Enabled)));

    let mut index = XSDT::new(OEM, TABLE_ID, 1);
    index.add_entry(append(&fixed.finalize()));
    index.add_entry(append(&controllers));
    let mut root = Vec::new();
    Rsdp::new(OEM, append(&index)).to_aml_bytes(&mut root);
    bytes.splice(..root.len(), root);
    bytes
}

fn devices(slots: &[DeviceSlot]) -> Sdt {
    let mut code = Vec::new();
    let mut describe = |name: &str, id: &dyn Aml, unit: u32, registers: &dyn Aml, line: u32| {
        let edge_triggered = Interrupt::new(true, true, false, false, line);
        let resources = Name::new("_CRS".into(), &ResourceTemplate::new(vec![registers, &edge_triggered]));
        let (id, unit) = (Name::new("_HID".into(), id), Name::new("_UID".into(), &unit));
        Device::new(format!("\\_SB_.{name}").as_str().into(), vec![&id, &unit, &resources]).to_aml_bytes(&mut code);
    };
    let serial = IO::new(layout::SERIAL_PORT, layout::SERIAL_PORT, 1, 8);
    describe("COM1", &EISAName::new("PNP0501"), 0, &serial, layout::SERIAL_INTERRUPT);
    for (unit, slot) in (0..).zip(slots) {
        let registers = Memory32Fixed::new(true, slot.address, DeviceSlot::SIZE);
        describe(&format!("VI{unit:02}"), &"LNRO0005", unit, &registers, slot.interrupt);
    }
    Name::new("_S5_".into(), &Package::new(vec![&layout::SLEEP_STATE_OFF])).to_aml_bytes(&mut code);

    let mut table = Sdt::new(*b"DSDT", 36, 6, OEM, TABLE_ID, 1);
    table.append_slice(&code);
    table
}
