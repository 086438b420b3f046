//! Images made from sandboxes.

use serde_json::json;

use super::Suite;
use crate::support::process::Drive;
use crate::support::tarball::tarball;

cases![
    a_commit_shows_the_same_files_as_its_sandbox,
    histories_temporary_files_and_exclusions_are_left_out,
    scrubbing_leaves_nothing_of_later_commits,
];

/// Every name with its type, mode, owner, links and target, and every file's hash.
const SURVEY: &str = "cd /w; find . | sort | xargs stat -c '%N %F %a %u:%g' ; \
                      find . -type f | sort | xargs stat -c '%h %s %Y'; find . -type f | sort | xargs md5sum";

fn a_commit_shows_the_same_files_as_its_sandbox(suite: &Suite) {
    let files =
        ["gone", "edited", "dir/a", "dir/deep/b", "redone/old", "flat/x", "over/y", "other/z"];
    let layer = files.iter().fold(tarball(), |layer, name| layer.file(&format!("w/{name}"), name));
    suite.home.import("start", &[layer], &json!({ "Env": ["A=1"] }));
    let sandbox = suite.create("--image start --env B=2");
    sandbox
        .sh("cd /w; rm gone; echo more >>edited; mv dir moved; rm moved/a; echo new >moved/deep/c");
    // A fork stands on its parent's changes as well as on the image.
    let sandbox = suite.own(&mut sandbox.dsec("fork", "")).remove(0);
    sandbox.sh("cd /w; rm -r redone flat over; mkdir redone; touch redone/new flat; mv other over
                mkdir up; mv moved/deep up; ln edited twin; ln -s nowhere link; mkfifo pipe
                chown 1234:5678 flat; chmod 4711 flat; dd of=sparse bs=1 seek=3000000 count=1 </dev/zero");
    let expected = sandbox.sh(SURVEY);

    sandbox.dsec("commit", "whole").succeeds();
    let script = format!("{SURVEY}; echo $A$B; hostname | diff - /etc/hostname");
    assert_eq!(suite.run("--image whole", &script).succeeds(), format!("{expected}12\n"));
    sandbox.dsec("pause", "").succeeds();
    let said = sandbox.dsec("commit", "patch --changes-only").succeeds();
    assert!(said.ends_with(" in 1 layer\n"), "{said}");
    assert_eq!(suite.run("--image start --layer patch", SURVEY).succeeds(), expected);
    assert_eq!(sandbox.sh(SURVEY), expected);
    sandbox.sh("touch /w/.wh.edited");
    sandbox.dsec("commit", "whole").is_refused(&[".wh.edited", "deletion"]);
    sandbox.dsec("commit", "host").is_refused(&["host", "built-in"]);
}

fn histories_temporary_files_and_exclusions_are_left_out(suite: &Suite) {
    suite.home.import("start", &[tarball().file("root/.bash_history", "")], &json!({}));
    let sandbox = suite.create("--image start");
    sandbox.sh(
        "mkdir -p /app/cache /app/.history; cd /app; touch .history/x /home/app/.ash_history a.log b.log cache/x /tmp/junk
                echo kept >/tmp/first; ln /tmp/first linked; rm /root/.bash_history",
    );
    let list = "find /app /tmp /home /root -type f | sort | xargs; cat /app/linked";
    sandbox
        .dsec("commit", "lean --exclude /app/cache --exclude **/*.log --exclude !app/b.log")
        .succeeds();
    assert_eq!(
        suite.run("--image lean", list).succeeds(),
        "/app/.history/x /app/b.log /app/linked\nkept\n"
    );
    sandbox.dsec("commit", "full --keep-temporary").succeeds();
    assert_eq!(suite.run("--image full", list).succeeds(), sandbox.sh(list));
}

fn scrubbing_leaves_nothing_of_later_commits(suite: &Suite) {
    let (home, identity) =
        (&suite.home, "git config --system user.name a; git config --system user.email a@b");
    let author = suite.create("--image debian");
    author.sh(&format!(
        "{identity}; git init -qb main /repo; cd /repo; echo bug >f; git add f; git commit -qm bug
         git tag -a v1 -m v1; echo the-answer >f; git commit -qam fix; git tag v2; git gc -q; git branch later"
    ));
    author.dsec("commit", "future").succeeds();
    let sandbox = suite.create("--image future");
    sandbox.sh("cd /repo; git notes add -m hint HEAD~; git reset -q --hard HEAD~; echo hint >f; git stash -q
                echo draft >g; git add g; echo edit >>f; chown -R 1000 /repo");
    sandbox.dsec("commit", "task --scrub-git /repo").succeeds();

    let check = "cd /repo; git fsck --unreachable; git for-each-ref --format='%(refname)'; git reflog
                 git cat-file --batch-all-objects --batch-check | wc -l; git status --short --branch";
    let left = "refs/heads/main\nrefs/tags/v1\n3\n## main\n M f\n?? g\n";
    assert_eq!(suite.run("--image task --user 1000", check).succeeds(), left);
    assert_eq!(sandbox.exec("-u 1000", "git -C /repo show later:f").succeeds(), "the-answer\n");

    // Nor does a lower layer hold what an upper one only hides.
    let layers = |name: &str| {
        let store = dsec_layerfs::Store::attach(&home.path().join("store")).unwrap();
        let layers = store.image(&name.parse().unwrap()).unwrap().layers;
        let own = layers[1..].iter().map(|layer| store.read_blob(&layer.digest).unwrap());
        String::from_utf8_lossy(&own.collect::<Vec<_>>().concat()).into_owned()
    };
    assert!(layers("future").contains("the-answer") && !layers("task").contains("the-answer"));
    sandbox.dsec("commit", "task --scrub-git /etc").is_refused(&["/etc", "git repository"]);
}
