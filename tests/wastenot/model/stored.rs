//! Version 1 of the stored formats must go on opening. If a test here fails, add a migration: do not renew
//! the files.

use std::fs;

use wastenot::text::Thinking;
use wastenot::wastenot_io::container::verify;
use wastenot::wastenot_io::convert::Settings;
use wastenot::{Chat, Input, Model, Options};

use super::{FAMILIES, Tiny, assert_goes_on, fixture, options};

fn stored_model(family: &str, exact: bool) -> Model {
    Model::open(fixture("stored").join(family), &Options { exact, ..options() }).unwrap()
}

#[track_caller]
fn assert_stored_logits(family: &str, model: &mut Model, input: &Input) {
    let bytes: Vec<_> = model.logits(input).unwrap().into_iter().flat_map(f32::to_le_bytes).collect();
    assert!(bytes == fs::read(fixture(&format!("stored/{family}.f32"))).unwrap(), "{family}");
}

#[test]
fn stored_containers_are_whole() {
    for family in FAMILIES {
        let damage = verify(&fixture("stored").join(family), 1, &|_| {}).unwrap();
        assert!(damage.is_empty(), "{damage:?}");
    }
}

#[test]
fn a_stored_container_gives_its_logits() {
    assert_stored_logits(
        "granite",
        &mut stored_model("granite", false),
        &vec![3, 1, 4, 1, 5, 9, 2, 6].into(),
    );
}

#[test]
fn a_stored_state_gives_its_logits_and_so_does_computing_it_again() {
    for (family, exact, images) in [("k3", false, 1), ("kimi-linear", true, 0)] {
        let mut model = stored_model(family, exact);
        let saved = model.load_state(0, fixture(&format!("stored/{family}.state"))).unwrap();
        let mut input = saved.input;
        assert_eq!((&saved.attachment[..], input.image_files().count()), (&b"kept"[..], images));
        assert_eq!(model.held(0), &input);
        input.push(6);
        assert_stored_logits(family, &mut model, &input);
        model.reset(0);
        assert_stored_logits(family, &mut model, &input);
    }
}

#[test]
fn a_stored_chat_goes_on() {
    let (mut model, mut chat) = (stored_model("granite", false), Chat::new(None, Thinking::Unspecified));
    chat.load(&mut model, fixture("stored/granite.chat")).unwrap();
    assert_eq!((chat.messages().len(), chat.messages()[0].text().as_str()), (2, "Hello"));
    let (mut input, held) = (chat.transcript().clone(), model.held(0).len());
    input.push(1);
    assert!(held > 0);
    assert_goes_on(&mut model, &input, held);
}

/// A repair rebuilds a record from its checkpoint, and needs the bytes that it had.
#[test]
fn the_kimi_models_convert_to_the_records_that_users_hold() {
    for (family, index_crc32) in [("k3", 1_178_404_694), ("kimi-linear", 2_652_716_587)] {
        let tiny = Tiny::converted(family, &Settings::default());
        assert_eq!(tiny.open(options()).files().fingerprint() >> 32, index_crc32, "{family}");
    }
}
