//! The built-in image.

use std::thread;

use dsec_layerfs::ImageName;

use crate::support::Fixture;

#[test]
fn the_host_image_runs_a_shell_and_python_and_holds_nothing_private() {
    let fixture = Fixture::new();
    let images = thread::scope(|scope| {
        [(); 4]
            .map(|()| scope.spawn(|| fixture.store.host_image().unwrap()))
            .map(|t| t.join().unwrap())
    });
    let image = fixture.store.image(&ImageName::host()).unwrap();
    assert!(images.iter().all(|each| *each == image));
    fixture.fsck(&image);

    let run = |script: &str| {
        let env = image.config.env.join(" ");
        fixture.inside(&image, &format!("env -i {env} chroot . sh -ec '{script}' 2>&1"))
    };
    assert_eq!(
        run(r#"echo a b | awk "{print \$2}" | sed s/b/c/ | gzip | zcat; bash -lc whoami"#),
        "c\nroot\n"
    );
    assert_eq!(
        run("stat -c %a /tmp; find / -name shadow -o -name '*-packages' -o -perm /6000"),
        "1777\n"
    );
    assert_eq!(run(r#"python3 -c "import asyncio, ctypes, json, ssl, zlib; print(6*7)""#), "42\n");
    assert!(!run(r#"python3 -vc "import json""#).contains("bytecode is stale"));
}
