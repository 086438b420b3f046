//! OCI layouts and `docker save` archives.

use dsec_layerfs::ImageConfig;
use serde_json::{Value, json};

use crate::support::Fixture;
use crate::support::layout::{Layout, config, gzip, index, sha256};
use crate::support::tarball::{Tarball, tarball};

fn layers() -> [Tarball; 2] {
    [tarball().file("a", "1").file("b", "1"), tarball().file(".wh.a", "").file("c", "2")]
}

fn with(mut descriptor: Value, key: &str, value: Value) -> Value {
    descriptor[key] = value;
    descriptor
}

fn platform(descriptor: Value, architecture: &str) -> Value {
    with(descriptor, "platform", json!({ "os": "linux", "architecture": architecture }))
}

fn old_docker_archive(top_layer: &Tarball) -> Vec<u8> {
    let config = config("amd64", &layers());
    let config_path = format!("{}.json", sha256(&config));
    let manifest = json!([{ "Config": config_path, "RepoTags": null, "Layers": ["1/layer.tar", "2/layer.tar"] }]);
    tarball()
        .file("1/layer.tar", layers()[0].bytes())
        .symlink("2/layer.tar", "../shared.tar")
        .file("shared.tar", top_layer.bytes())
        .file(&config_path, &config)
        .file("manifest.json", manifest.to_string())
        .bytes()
}

#[test]
fn every_format_gives_the_same_image() {
    let fixture = Fixture::new();
    let image = fixture.import_layers(&layers());
    let expected = ImageConfig {
        env: vec!["A=x y".into()],
        user: Some("1234".into()),
        workdir: Some("/app".into()),
        entrypoint: Vec::new(),
        cmd: vec!["sh".into()],
        ..ImageConfig::default()
    };
    assert_eq!((&*fixture.leaves(&image), &image.config), ("b=1 c=2", &expected));

    fixture.write("old.tar.gz", gzip(&old_docker_archive(&layers()[1])));
    let new = Layout::new(fixture.path("new"));
    let store = |bytes: Vec<u8>| {
        format!("blobs/{}", new.blob(bytes)["digest"].as_str().unwrap().replace(':', "/"))
    };
    let manifest = json!([{
        "Config": store(config("amd64", &layers()).into()),
        "Layers": [store(layers()[0].bytes()), store(gzip(&layers()[1].bytes()))],
    }]);
    fixture.write("new/manifest.json", manifest.to_string());
    fixture.sh("tar -C new -cf new.tar .; tar -C layers -c . | zstd > oci.tar.zst");
    for source in ["old.tar.gz", "new", "new.tar", "oci.tar.zst"] {
        assert_eq!(fixture.import(source).digest, image.digest, "{source}");
    }
}

#[test]
fn a_nested_index_yields_linux_amd64() {
    let fixture = Fixture::new();
    let layout = Layout::new(fixture.path("multi"));
    let left_out = json!({ "digest": format!("sha256:{}", sha256("absent")) });
    let inner = [platform(left_out, "arm64"), platform(layout.image("amd64", &layers()), "amd64")];
    layout.index(&[layout.blob(index(&inner))]);
    assert_eq!(fixture.leaves(&fixture.import("multi")), "b=1 c=2");
}

#[test]
fn the_name_picks_among_several_images() {
    let fixture = Fixture::new();
    let layout = Layout::new(fixture.path("both"));
    layout.index(&["v1", "v2"].map(|tag| {
        let annotations = json!({ "org.opencontainers.image.ref.name": tag });
        with(layout.image("amd64", &[tarball().file("tag", tag)]), "annotations", annotations)
    }));
    fixture.assert_refused("both", r#"2 images, tagged ["v1", "v2"]"#);
    assert_eq!(fixture.leaves(&fixture.try_import("both", "app:v2").unwrap()), "tag=v2");
}

#[test]
fn another_architecture_is_refused() {
    let fixture = Fixture::new();
    let layout = Layout::new(fixture.path("arm"));
    let image = layout.image("arm64", &layers());
    for descriptor in [image.clone(), platform(image, "arm64")] {
        layout.index(&[descriptor]);
        fixture.assert_refused("arm", "built for linux/arm64");
    }
}

#[test]
fn a_swapped_or_missing_layer_is_refused() {
    let fixture = Fixture::new();
    let impostor = tarball().file("other", "");
    fixture.write("docker.tar", old_docker_archive(&impostor));
    fixture.assert_refused("docker.tar", "2/layer.tar does not match its digest");

    let layout = Layout::new(fixture.path("oci"));
    layout.index(&[layout.image("amd64", &layers())]);
    let top = format!("oci/blobs/sha256/{}", sha256(gzip(&layers()[1].bytes())));
    fixture.write(&top, gzip(&impostor.bytes()));
    fixture.assert_refused("oci", "does not match its digest");
    std::fs::remove_file(fixture.path(&top)).unwrap();
    fixture.assert_refused("oci", "is missing");
}

#[test]
fn a_projects_own_manifest_is_just_a_file() {
    let fixture = Fixture::new();
    fixture.write("site", tarball().file("manifest.json", "{}").bytes());
    assert_eq!(fixture.leaves(&fixture.import("site")), "manifest.json={}");
}
