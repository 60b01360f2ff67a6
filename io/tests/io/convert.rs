use wastenot_io::{checkpoint::Folder, config::*, container::*, convert::*};
#[test]
fn fixtures_convert() {
    for name in ["k3-tiny", "kimi-linear-tiny", "granite-tiny"] {
        for settings in [Settings::native(), Settings::default()] {
            let out = tempfile::tempdir().unwrap();
            let source = Folder::open(
                &std::path::Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures").join(name),
            )
            .unwrap();
            convert(
                &source,
                out.path(),
                &settings,
                &["preprocessor_config.json"],
                2,
                wastenot_io::isa::fastest(),
                &|_| {},
            )
            .unwrap();
            let model = StoredModel::of(&Container::open(out.path(), true).unwrap()).unwrap();
            assert_eq!(model.layout.codecs.experts, settings.expected_layout(&model.config).codecs.experts);
        }
    }
    assert!(ModelConfig::preset("k3").is_some());
}
