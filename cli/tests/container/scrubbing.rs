//! `--scrub-git` on repositories of every shape. It is the same script on both kinds.

use crate::conformance::{Sandbox, Suite};
use crate::support::process::Drive;

cases![
    nested_repositories_are_scrubbed_and_lookalikes_are_left_alone,
    shallow_partial_and_sparse_clones_still_work,
    a_scrub_that_would_leave_the_answer_is_refused,
];

/// It has the repository `/origin`, whose last commit is the answer.
fn with_origin<'a>(suite: &'a Suite, script: &str) -> Sandbox<'a> {
    let sandbox = suite.create("--image debian");
    sandbox.sh(&format!(
        "for pair in user.name=a user.email=a@b protocol.file.allow=always uploadpack.allowFilter=true; do
             git config --system ${{pair%=*}} ${{pair#*=}}
         done
         git init -qb main /origin; cd /origin; mkdir d e
         for step in old bug answer; do echo $step | tee d/x >e/y; git add .; git commit -qm $step; done
         {script}"
    ));
    sandbox
}

const SUBJECTS: &str = "subjects() { git -C \"$1\" cat-file --batch-all-objects --batch | grep -ax 'bug\\|answer' | sort -u | xargs; }";

fn nested_repositories_are_scrubbed_and_lookalikes_are_left_alone(suite: &Suite) {
    let sandbox = with_origin(
        suite,
        "git clone -q /origin '/my app'; cd '/my app'; git reset -q --hard HEAD~
         git submodule -q add /origin sub; git -C sub checkout -q HEAD~; git submodule -q add /origin unused
         git clone -q --bare /origin data.git; touch data.git/refs/keep; git add .; git commit -qm more; git submodule -q deinit -f unused
         git clone -q --shared . inner; git clone -q --bare /origin mirror.git; git -C mirror.git branch -f main main~
         mkdir -p cache fixture/.git; touch cache/.git cache/kept fixture/kept; git init -q unborn",
    );
    sandbox.dsec("commit", "task --scrub-git").arg("/my app").succeeds();
    let check = format!(
        "{SUBJECTS}; cd '/my app'; for it in sub mirror.git data.git; do subjects $it; done
         git -C inner log --format=%s | xargs; ls cache fixture .git/modules | xargs; git status -suno"
    );
    let seen = "bug\nbug\nanswer bug\nmore bug old\n.git/modules: sub cache: kept fixture: kept\n";
    assert_eq!(suite.run("--image task", &check).succeeds(), seen);
}

fn shallow_partial_and_sparse_clones_still_work(suite: &Suite) {
    let sandbox = with_origin(
        suite,
        "git clone -q --depth 2 file:///origin /shallow; git -C /shallow checkout -q HEAD~
         git clone -q --filter=blob:none --sparse file:///origin /partial; cd /partial
         git sparse-checkout set d; git reset -q --hard HEAD~; git update-ref refs/remotes/origin/main HEAD; rm -r /origin",
    );
    sandbox.dsec("commit", "task --scrub-git /shallow --scrub-git /partial").succeeds();
    let check = format!(
        "{SUBJECTS}; for it in /shallow /partial; do subjects $it; git -C $it status -s; git -C $it log --format=%s | xargs; done
         git -C /partial symbolic-ref refs/remotes/origin/HEAD"
    );
    let seen = "bug\nbug\nbug\nbug old\nrefs/remotes/origin/main\n";
    assert_eq!(suite.run("--image task", &check).succeeds(), seen);
}

fn a_scrub_that_would_leave_the_answer_is_refused(suite: &Suite) {
    let sandbox = with_origin(
        suite,
        "git clone -q --shared /origin /borrower; git clone -q /origin /trees; git -C /trees worktree add -q --detach /tree
         git clone -q /origin /ahead; cd /ahead; git submodule -q add /origin sub; git -C sub checkout -q HEAD~
         git commit -qam sub; git -C sub checkout -q main
         git clone -q --no-local /origin /broken; rm /broken/.git/objects/pack/*
         mkdir /copied; echo 'gitdir: /nowhere' >/copied/.git",
    );
    for (path, phrase) in [
        ("/borrower", "borrows objects"),
        ("/trees", "another work tree"),
        ("/tree", "linked work tree"),
        ("/ahead", "submodule sub"),
        ("/broken", "fatal"),
        ("/copied", "not the top"),
        ("/tmp/repo", "--keep-temporary"),
    ] {
        sandbox.dsec("commit", &format!("unmade --scrub-git {path}")).is_refused(&[path, phrase]);
    }
}
