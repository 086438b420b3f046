//! What overlayfs shows of a stack of layers.

use std::collections::BTreeMap;

use crate::support::Fixture;
use crate::support::tarball::{Tarball, tarball};

#[track_caller]
fn assert_leaves(layers: &[Tarball], expected: &str) {
    let fixture = Fixture::new();
    assert_eq!(fixture.leaves(&fixture.import_layers(layers)), expected);
}

#[test]
fn whiteouts_hide_lower_layers_only() {
    let layers = [
        tarball().file("d/old", "1").file("d/sub/old", "1").file("x", "1").file("y", "1"),
        tarball()
            .file("d/.new", "2")
            .file("d/sub/new", "2")
            .file("d/.wh..wh..opq", "")
            .file(".wh.x", "")
            .file("y", "2")
            .file(".wh.y", "")
            .file("fresh/.wh.never", ""),
        tarball().file("x", "3").file(".wh..wh.plnk/1", ""),
    ];
    assert_leaves(&layers[..2], "d/.new=2 d/sub/new=2 fresh y=2");
    assert_leaves(&layers, "d/.new=2 d/sub/new=2 fresh x=3 y=2");
}

#[test]
fn an_opaque_root_hides_everything_below() {
    let lower = tarball().file("a", "1").file("d/a", "1").file("e/a", "1");
    assert_leaves(&[lower, tarball().file("d/b", "2").file(".wh..wh..opq", "")], "d/b=2");
}

#[test]
fn an_images_own_overlay_attributes_have_no_effect() {
    let upper = tarball().pax("SCHILY.xattr.trusted.overlay.opaque", "y").dir("d", 0o755, 0);
    assert_leaves(&[tarball().file("d/a", "1"), upper], "d/a=1");
}

#[test]
fn entries_pass_through_symlinks_but_directories_replace_them() {
    let lower = tarball().file("usr/lib/a", "1").symlink("lib", "usr/lib").symlink("old", "/usr");
    let upper = tarball()
        .file("lib/b", "2")
        .file("lib/.wh.a", "")
        .symlink("here", "/usr/../usr")
        .file("here/c", "2")
        .dir("old", 0o755, 0)
        .file("old/d", "2");
    assert_leaves(&[lower, upper], "here lib old/d=2 usr/c=2 usr/lib/b=2");
}

#[test]
fn dot_dot_stops_at_the_root() {
    let layer = tarball()
        .file("../../a", "1")
        .symlink("up", "../../..")
        .file("up/b", "2")
        .hard_link("x/../c", "../../up/a");
    assert_leaves(&[layer], "a=1 b=2 c=1 up");
}

#[test]
fn the_last_duplicate_wins_and_links_keep_the_first() {
    let layer = tarball().file("a", "1").hard_link("b", "a").file("a", "2").hard_link("a", "a");
    assert_leaves(&[layer.file("d/x", "1").file("d", "2")], "a=2 b=1 d=2");
}

#[test]
fn a_hard_link_to_a_lower_file_shares_its_inode() {
    let fixture = Fixture::new();
    let image = fixture.import_layers(&[
        tarball().file("a", "text").hard_link("d/b", "a"),
        tarball().file("other", "x").hard_link("c", "a"),
    ]);
    let seen = fixture.inside(&image, "test a -ef c -a d/b -ef c; cat c; stat -c ' %h' c");
    assert_eq!(seen, "text 3\n");
}

#[test]
fn implicit_parents_keep_their_mode_and_owner() {
    let fixture = Fixture::new();
    let image = fixture
        .import_layers(&[tarball().dir("tmp", 0o1777, 7), tarball().file("tmp/new/file", "")]);
    assert_eq!(fixture.inside(&image, "stat -c '%a %u' tmp tmp/new"), "1777 7\n755 0\n");
}

#[test]
fn repeated_and_empty_layers_are_stacked_once() {
    let fixture = Fixture::new();
    let (a, b) = (tarball().file("x", "a"), tarball().file("x", "b").file("y", "b"));
    let image = fixture.import_layers(&[a.clone(), tarball(), b, tarball(), a]);
    assert_eq!((image.layers.len(), &*fixture.leaves(&image)), (2, "x=a y=b"));
    assert_eq!(fixture.import_layers(&[]).layers.len(), 1);
}

#[test]
fn random_stacks_show_what_a_plain_model_predicts() {
    let fixture = Fixture::new();
    for seed in 0..8 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut model = BTreeMap::<String, usize>::new();
        let mut layers = Vec::new();
        for n in 0..5 {
            let mut layer = tarball();
            for _ in 0..10 {
                let dir = ["", "a/", "b/", "a/a/", "a/b/", "b/a/a/"][rng.usize(..6)];
                let (file, victim) = (rng.char('x'..='y'), ["a", "b", "x"][rng.usize(..3)]);
                let (marker, hidden) = match rng.u8(..12) {
                    0 => (".wh..opq", dir.to_owned()),
                    1..4 => (victim, format!("{dir}{victim}")),
                    _ => {
                        layer = layer.file(&format!("{dir}{file}"), n.to_string());
                        model.insert(format!("{dir}{file}"), n);
                        continue;
                    }
                };
                layer = layer.file(&format!("{dir}.wh.{marker}"), "");
                model.retain(|path, &mut from| from == n || !path.starts_with(&hidden));
            }
            layers.push(layer);
        }
        let leaves = fixture.leaves(&fixture.import_layers(&layers));
        let seen: Vec<_> = leaves.split(' ').filter(|leaf| leaf.contains('=')).collect();
        let expected: Vec<_> = model.iter().map(|(path, n)| format!("{path}={n}")).collect();
        assert_eq!(seen, expected, "seed {seed}");
    }
}
