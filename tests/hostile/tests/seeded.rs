//! The fuzz targets on random bytes, the same on every run.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed, TestRunner};

fn holds(target: fn(&[u8]), cases: u32) {
    let config = Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() };
    let outcome = TestRunner::new(config).run(&prop::collection::vec(any::<u8>(), 0..600), |bytes| {
        target(&bytes);
        Ok(())
    });
    outcome.unwrap();
}

#[test]
fn the_block_device_keeps_its_promises_to_any_driver() {
    holds(cinderbox_hostile::block, 400);
}

#[test]
fn the_vsock_device_keeps_its_promises_to_any_driver() {
    holds(cinderbox_hostile::vsock, 300);
}

#[test]
fn the_transport_keeps_its_promises_to_any_driver() {
    holds(cinderbox_hostile::transport, 400);
}

#[test]
fn the_host_keeps_its_promises_whatever_the_agent_sends() {
    holds(cinderbox_hostile::agent, 900);
}

#[test]
fn any_name_is_refused_or_plain_text() {
    holds(cinderbox_hostile::names, 5000);
}

#[test]
fn any_first_bytes_get_one_verdict_however_they_are_cut() {
    holds(cinderbox_hostile::first_bytes, 5000);
}

#[test]
fn any_name_servers_reply_yields_bounded_records() {
    holds(cinderbox_hostile::dns_reply, 5000);
}

#[test]
fn secrets_are_masked_however_a_stream_is_cut() {
    holds(cinderbox_hostile::masker, 5000);
}

#[test]
fn nothing_is_allowed_without_a_rule_whatever_the_agent_asks() {
    holds(cinderbox_hostile::questions, 600);
}

#[test]
fn a_forged_snapshot_is_refused_or_safe_to_use() {
    holds(cinderbox_hostile::snapshot, 900);
}

#[test]
fn any_layers_are_refused_or_become_a_sound_image() {
    holds(cinderbox_hostile::layers, 3000);
}

#[test]
fn an_index_of_gits_yields_its_paths_and_no_more_than_it_holds() {
    holds(cinderbox_hostile::git_index, 3000);
}

#[test]
fn a_guests_bundle_is_refused_or_gets_a_plain_header() {
    holds(cinderbox_hostile::git_bundle, 3000);
}

#[test]
fn an_upload_yields_the_same_files_however_it_is_cut() {
    holds(cinderbox_hostile::multipart, 3000);
}

#[test]
fn whatever_a_guests_server_sends_its_client_gets_one_reply() {
    holds(cinderbox_hostile::port_reply, 1500);
}

#[test]
fn a_guest_releases_only_its_own_pages_and_only_those_that_it_names() {
    holds(cinderbox_hostile::reclaim, 200);
}
