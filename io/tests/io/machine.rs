use std::sync::Arc;

use wastenot_core::host::RecordId;
use wastenot_io::machine::{self, parse_cpu_list};
use wastenot_io::pages::Pages;
use wastenot_io::pool::Pool;

use crate::readers::{CORRUPT, Drives};

#[test]
fn this_machines_figures_agree_with_each_other() {
    let physical = machine::physical_memory().unwrap();
    assert!((1 << 20..=physical).contains(&machine::available_memory().unwrap()));
    Pages::new(32 << 20).unwrap().fill(1);
    assert!((30 << 20..physical).contains(&machine::peak_resident_memory().unwrap()));
    assert!((1..=std::thread::available_parallelism().unwrap().get()).contains(&machine::default_threads()));
}

#[test]
fn cpu_lists_are_read_as_linux_writes_them() {
    assert_eq!(parse_cpu_list("8, 0-2,1\n").unwrap(), [0, 1, 2, 8]);
    for bad in ["", "1,", "3-1", "-1", "1-", "a", "0-99999999999", "1-2-3"] {
        assert!(parse_cpu_list(bad).is_err(), "{bad:?}");
    }
}

#[test]
fn the_ram_rate_is_measured_even_with_little_memory() {
    assert!(machine::ram_read_rate(&Pool::new(2).unwrap(), 0).unwrap().is_normal());
}

#[test]
fn the_record_rate_reads_each_record_once_and_names_a_bad_one() {
    let drives = Arc::<Drives>::default();
    drives.release(0..=CORRUPT);
    let sample: Vec<_> = (0..20).map(|record| (RecordId(record), 1000 * record as usize)).collect();
    assert!(machine::record_read_rate(drives.clone(), 1, &sample).unwrap().is_normal());
    assert_eq!(drives.started(0), Vec::from_iter(0..20));
    let error = machine::record_read_rate(drives.clone(), 2, &[(RecordId(CORRUPT), 1)]).unwrap_err();
    assert_eq!(error.to_string(), "record 98: the checksum does not match");
    assert!(machine::record_read_rate(drives, 2, &[]).is_err());
}
