//! The `state` file, and the error that each kind of damage gets.

use std::io::Read;

use cinderbox_snapshot::machine::{CpuModel, DEVICE_LAYOUT, Machine, Transport};
use cinderbox_snapshot::{Error, Guest, Image, Layer, LayerId, Manifest, Mount, Runs, Table, WorkingSet};
use proptest::prelude::*;

use crate::tables::forged;
use crate::{SHAPE, seeded};

pub fn manifest() -> Manifest {
    let image = Image {
        name: "i".into(),
        len: 5,
        crc32: 6,
        env: vec!["A=b".into()],
        user: Some("u".into()),
        workdir: Some("/".into()),
        command: vec!["c".into()],
        ..Image::default()
    };
    let set = WorkingSet { program: "p".into(), read: runs([(1, 2)]), written: runs([(3, 4)]) };
    Manifest {
        shape: SHAPE,
        layers: vec![Layer { id: LayerId(7), pages: 9, crc32: 8 }],
        memory: forged(&[[1, 2, 7, 3]]),
        disk: Table::default(),
        machine: vec![0xaa].into(),
        guest: Guest {
            image,
            protocol: 1,
            working_sets: vec![set],
            cpu_baseline: None,
            has_workspace: None,
            mounts: None,
        },
        saved_at: 10,
        added_pages: 11,
        architecture: None,
    }
}

/// The CBOR of [`manifest`], written out from `docs/snapshots.md`.
const BODY: &[u8] = b"\x88\
    \x83\x01\x1a\x04\0\0\0\x1a\x01\0\0\0\
    \x81\x83\x07\x09\x08\
    \x81\x84\x01\x02\x07\x03\
    \x80\
    \x41\xaa\
    \x83\x87\x61i\x05\x06\x81\x63A=b\x61u\x61/\x81\x61c\x01\x81\x83\x61p\
    \x48\x01\0\0\0\x02\0\0\0\x48\x03\0\0\0\x04\0\0\0\
    \x0a\x0b";

fn sealed(version: u32, body: &[u8]) -> Vec<u8> {
    let fields = [version, body.len().try_into().unwrap(), crc32fast::hash(body)].map(u32::to_le_bytes);
    [b"CINDSNAP", fields.as_flattened(), body].concat()
}

fn error(bytes: &[u8]) -> Error {
    Manifest::from_bytes(bytes).unwrap_err()
}

#[test]
fn format_1_is_written_and_read_as_documented() {
    assert_eq!(manifest().to_bytes(), sealed(1, BODY));
    assert_eq!(Manifest::from_bytes(&sealed(1, BODY)).unwrap(), manifest());
}

fn with_mounts(count: usize) -> Manifest {
    let mut manifest = Manifest { architecture: Some("x86_64".into()), ..manifest() };
    let mount = Mount { image: "d".into(), len: 12, crc32: 13, path: "/d".into(), digest: Some("s".into()) };
    manifest.guest.mounts = Some(vec![mount; count]);
    manifest
}

/// The CBOR of [`with_mounts`], for one mount.
const BODY_2: &[u8] = b"\x89\
    \x83\x01\x1a\x04\0\0\0\x1a\x01\0\0\0\
    \x81\x83\x07\x09\x08\
    \x81\x84\x01\x02\x07\x03\
    \x80\
    \x41\xaa\
    \x86\x87\x61i\x05\x06\x81\x63A=b\x61u\x61/\x81\x61c\x01\x81\x83\x61p\
    \x48\x01\0\0\0\x02\0\0\0\x48\x03\0\0\0\x04\0\0\0\
    \xf6\xf6\x81\x85\x61d\x0c\x0d\x62/d\x61s\
    \x0a\x0b\x66x86_64";

#[test]
fn format_2_is_written_and_read_as_documented() {
    assert_eq!(with_mounts(1).to_bytes(), sealed(2, BODY_2));
    assert_eq!(Manifest::from_bytes(&sealed(2, BODY_2)).unwrap(), with_mounts(1));
}

#[test]
fn format_2_must_name_this_architecture() {
    let foreign = Manifest { architecture: Some("aarch64".into()), ..manifest() };
    assert!(matches!(error(&foreign.to_bytes()), Error::Architecture(name) if name == "aarch64"));
    assert!(matches!(error(&sealed(2, BODY)), Error::Malformed(_)));
}

#[test]
fn format_2_has_up_to_eight_mounts_and_format_1_none() {
    Manifest::from_bytes(&with_mounts(8).to_bytes()).unwrap();
    for bytes in [with_mounts(9).to_bytes(), sealed(1, BODY_2)] {
        assert!(matches!(error(&bytes), Error::Malformed(_)));
    }
}

#[test]
fn a_field_added_at_the_end_is_ignored() {
    assert_eq!(Manifest::from_bytes(&sealed(1, &[b"\x89", &BODY[1..], b"\x63new"].concat())).unwrap(), manifest());
}

#[test]
fn reading_from_a_stream_takes_the_state_and_no_more() {
    let mut stream = &[&sealed(1, BODY)[..], b"next"].concat()[..];
    assert_eq!(Manifest::read_from(&mut stream).unwrap(), manifest());
    assert_eq!(stream, b"next");
}

#[test]
fn a_stream_that_claims_an_endless_state_is_malformed() {
    let mut endless = b"CINDSNAP\x01\0\0\0".chain(std::io::repeat(0xff));
    assert!(matches!(Manifest::read_from(&mut endless), Err(Error::Malformed(_))));
}

#[test]
fn another_kind_of_file_is_foreign() {
    for bytes in [&b"#"[..], b"\x7fELF and a good deal more than a header", &sealed(0, BODY)] {
        assert!(matches!(error(bytes), Error::Foreign), "{bytes:?}");
    }
}

#[test]
fn a_later_version_is_too_new_whatever_follows() {
    assert!(matches!(error(&sealed(3, b"not CBOR")[..22]), Error::TooNew(3)));
}

#[test]
fn a_state_cut_anywhere_is_truncated() {
    let bytes = sealed(1, BODY);
    for len in 0..bytes.len() {
        assert!(matches!(error(&bytes[..len]), Error::Truncated(_)), "{len} bytes");
    }
}

#[test]
fn a_flipped_bit_in_the_checksum_or_the_body_is_an_alteration() {
    for bit in 16 * 8..sealed(1, BODY).len() * 8 {
        let mut bytes = sealed(1, BODY);
        bytes[bit / 8] ^= 1 << (bit % 8);
        assert!(matches!(error(&bytes), Error::Altered(_)), "bit {bit}");
    }
}

#[test]
fn a_byte_after_the_end_is_an_alteration() {
    assert!(matches!(error(&[sealed(1, BODY), vec![0]].concat()), Error::Altered(_)));
}

#[test]
fn a_manifest_that_breaks_a_limit_is_malformed() {
    let forgeries: [fn(&mut Manifest); 15] = [
        |it| it.shape.cpus = 0,
        |it| it.shape.cpus = 33,
        |it| it.shape.memory = 63 << 20,
        |it| it.shape.memory += 4096,
        |it| it.shape.disk = 2 << 40,
        |it| it.layers.push(it.layers[0]),
        |it| it.layers[0].pages = u64::MAX,
        |it| it.layers.extend((100..164).map(|id| Layer { id: LayerId(id), pages: 1, crc32: 0 })),
        |it| it.memory = forged(&[[16_384, 1, 7, 0]]),
        |it| it.disk = forged(&[[4096, 1, 7, 0]]),
        |it| {
            it.shape.disk = 1 << 30;
            it.disk = forged(&(0..16_385).map(|page| [page, 1, 7, 0]).collect::<Vec<_>>());
        },
        |it| it.guest.working_sets[0].read = runs([(1, 2), (0, 1)]),
        |it| it.guest.working_sets[0].written = runs([(16_384, 1)]),
        |it| it.guest.working_sets[0].written = runs([(0xffff_ffff, 2)]),
        |it| it.machine = vec![0; Manifest::MAX_LEN].into(),
    ];
    for (index, forge) in forgeries.into_iter().enumerate() {
        let mut manifest = manifest();
        forge(&mut manifest);
        assert!(matches!(error(&manifest.to_bytes()), Error::Malformed(_)), "forgery {index}");
    }
}

#[test]
fn cbor_that_claims_an_endless_list_or_nests_deeply_is_malformed() {
    let endless = [&BODY[..13], b"\x9b\xff\xff\xff\xff\xff\xff\xff\xff"].concat();
    let deep = [b"\x89", &BODY[1..], &vec![0x81; 1 << 20]].concat();
    for body in [endless, deep] {
        assert!(matches!(error(&sealed(1, &body)), Error::Malformed(_)));
    }
}

#[test]
fn machine_state_is_read_only_with_a_known_layout_and_its_devices() {
    let transport = Transport {
        status: 1,
        driver_features: 2,
        device_features_select: 3,
        driver_features_select: 4,
        queue_select: 5,
        interrupt_status: 6,
        queues: Vec::new(),
    };
    let machine = Machine {
        device_layout: DEVICE_LAYOUT,
        cpu: CpuModel { cpuid: Vec::new(), feature_msrs: Vec::new(), tsc_khz: 1 },
        vcpus: Vec::new(),
        irqchips: [1, 2, 3].map(|byte| vec![byte].into()),
        clock_ns: 4,
        serial: [5; 9],
        transports: vec![transport.clone(); 3],
        vsock: Default::default(),
    };
    assert_eq!(Machine::from_bytes(&machine.to_bytes()).unwrap(), machine);
    for (device_layout, devices, is_valid) in
        [(1, 3, true), (1, 4, false), (2, 2, false), (2, 11, true), (2, 12, false), (3, 3, false)]
    {
        let other = Machine { device_layout, transports: vec![transport.clone(); devices], ..machine.clone() };
        assert_eq!(Machine::from_bytes(&other.to_bytes()).is_ok(), is_valid, "{device_layout}, {devices}");
    }
}

proptest! {
    #![proptest_config(seeded(5000))]

    #[test]
    fn a_forgery_with_a_good_checksum_is_malformed_or_usable(
        edits in prop::collection::vec((0..BODY.len(), any::<u8>()), 1..4),
    ) {
        let mut body = BODY.to_vec();
        edits.into_iter().for_each(|(at, byte)| body[at] = byte);
        match Manifest::from_bytes(&sealed(1, &body)) {
            Ok(manifest) => prop_assert_eq!(Manifest::from_bytes(&manifest.to_bytes())?, manifest),
            Err(error) => prop_assert!(matches!(error, Error::Malformed(_)), "{error}"),
        }
    }
}

fn runs<const N: usize>(runs: [(u64, u64); N]) -> Runs {
    runs.into_iter().map(|(start, len)| start..start + len).collect()
}
