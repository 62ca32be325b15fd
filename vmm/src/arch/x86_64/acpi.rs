//! Builds the ACPI tables, which are the only way for a stock kernel to find the vCPUs and the virtio-mmio devices.

use acpi_tables::Aml;
use acpi_tables::aml::{Device, EISAName, IO, Interrupt, Memory32Fixed, Name, Package, ResourceTemplate};
use acpi_tables::fadt::{FADT, FADTBuilder, Flags};
use acpi_tables::gas::{AccessSize, AddressSpace, GAS};
use acpi_tables::madt::{EnabledStatus, IoApic, LocalInterruptController, MADT, ProcessorLocalApic};
use acpi_tables::rsdp::Rsdp;
use acpi_tables::sdt::Sdt;
use acpi_tables::xsdt::XSDT;

use super::layout::{self, MmioSlot};

const OEM_ID: [u8; 6] = *b"VMTOOL";
const OEM_TABLE_ID: [u8; 8] = *b"MICROVM ";
const OEM_REVISION: u32 = 1;
const TABLE_HEADER_LENGTH: u32 = 36;
const TABLE_ALIGNMENT: usize = 16;
const DSDT_REVISION: u8 = 6;

// Flags in the FADT's IAPC_BOOT_ARCH field.
const IAPC_VGA_NOT_PRESENT: u16 = 1 << 2;
const IAPC_CMOS_RTC_NOT_PRESENT: u16 = 1 << 5;

// The hardware ids by which Linux picks a driver.
const HID_16550_UART: &str = "PNP0501";
const HID_VIRTIO_MMIO: &str = "LNRO0005";

/// Builds the bytes to put at [`layout::ACPI_TABLES_START`]: the RSDP, and then the tables that it leads to.
pub fn build_tables(vcpu_count: u8, slots: &[MmioSlot]) -> Vec<u8> {
    // The RSDP is filled in last, when the XSDT's address is known.
    let mut bytes = vec![0; Rsdp::len()];
    let dsdt_address = append_table(&mut bytes, &dsdt(slots));

    let mut xsdt = XSDT::new(OEM_ID, OEM_TABLE_ID, OEM_REVISION);
    xsdt.add_entry(append_table(&mut bytes, &fadt(dsdt_address)));
    xsdt.add_entry(append_table(&mut bytes, &madt(vcpu_count)));
    let xsdt_address = append_table(&mut bytes, &xsdt);

    let mut rsdp = Vec::new();
    Rsdp::new(OEM_ID, xsdt_address).to_aml_bytes(&mut rsdp);
    bytes[..rsdp.len()].copy_from_slice(&rsdp);
    bytes
}

/// Appends `table` to `bytes`, and returns the guest address that it will have.
fn append_table(bytes: &mut Vec<u8>, table: &dyn Aml) -> u64 {
    bytes.resize(bytes.len().next_multiple_of(TABLE_ALIGNMENT), 0);
    let address = layout::ACPI_TABLES_START + bytes.len() as u64;
    table.to_aml_bytes(bytes);
    address
}

/// Builds the Fixed ACPI Description Table, for a hardware-reduced machine whose only registers are those for sleep.
fn fadt(dsdt_address: u64) -> FADT {
    let mut fadt =
        FADTBuilder::new(OEM_ID, OEM_TABLE_ID, OEM_REVISION).flag(Flags::HwReducedAcpi).dsdt_64(dsdt_address);
    let sleep_register = GAS::new(AddressSpace::SystemIo, 8, 0, AccessSize::ByteAccess, layout::ACPI_SLEEP_PORT.into());
    fadt.sleep_control_reg = sleep_register;
    fadt.sleep_status_reg = sleep_register;
    fadt.iapc_boot_arch = (IAPC_VGA_NOT_PRESENT | IAPC_CMOS_RTC_NOT_PRESENT).into();
    fadt.finalize()
}

/// Builds the Multiple APIC Description Table, which lists the I/O APIC and each vCPU's local APIC.
fn madt(vcpu_count: u8) -> MADT {
    let mut madt =
        MADT::new(OEM_ID, OEM_TABLE_ID, OEM_REVISION, LocalInterruptController::Address(layout::LAPIC_START));
    madt.add_structure(IoApic::new(0, layout::IOAPIC_START, 0));
    for id in 0..vcpu_count {
        madt.add_structure(ProcessorLocalApic::new(id, id, EnabledStatus::Enabled));
    }
    madt
}

/// Builds the Differentiated System Description Table, which describes the devices and how to power off.
fn dsdt(slots: &[MmioSlot]) -> Sdt {
    let mut aml = Vec::new();
    let serial_ports = IO::new(layout::COM1_PORT, layout::COM1_PORT, 1, layout::COM1_PORT_COUNT);
    append_device(&mut aml, "COM1", &EISAName::new(HID_16550_UART), 0, &serial_ports, layout::COM1_IRQ);
    for (uid, slot) in (0..).zip(slots) {
        let registers = Memory32Fixed::new(true, slot.address, MmioSlot::SIZE);
        append_device(&mut aml, &format!("VI{uid:02}"), &HID_VIRTIO_MMIO, uid, &registers, slot.irq);
    }
    Name::new("_S5_".into(), &Package::new(vec![&layout::SLP_TYP_S5])).to_aml_bytes(&mut aml);

    let mut dsdt = Sdt::new(*b"DSDT", TABLE_HEADER_LENGTH, DSDT_REVISION, OEM_ID, OEM_TABLE_ID, OEM_REVISION);
    dsdt.append_slice(&aml);
    dsdt
}

/// Appends the AML for a device on the system bus, with one range of registers and one interrupt.
fn append_device(aml: &mut Vec<u8>, name: &str, hid: &dyn Aml, uid: u32, registers: &dyn Aml, irq: u32) {
    // The flags mean consumer, edge-triggered, active high and exclusive.
    let interrupt = Interrupt::new(true, true, false, false, irq);
    let hid = Name::new("_HID".into(), hid);
    let uid = Name::new("_UID".into(), &uid);
    let crs = Name::new("_CRS".into(), &ResourceTemplate::new(vec![registers, &interrupt]));
    Device::new(format!("\\_SB_.{name}").as_str().into(), vec![&hid, &uid, &crs]).to_aml_bytes(aml);
}
