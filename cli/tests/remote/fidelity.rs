//! What other tools make looks the same here, and what is made here looks the same to them.

use crate::servers::{Auth, Registry};
use crate::support::home::Home;
use crate::support::process::Drive;

/// Describes every file but those that a runtime supplies.
const SURVEY: &str = r#"
import hashlib, os, stat, sys
supplied = {b"/dev", b"/proc", b"/sys", b"/etc/hostname", b"/etc/hosts", b"/etc/mtab", b"/etc/resolv.conf"}
pending, first_names = [b"/"], {}
while pending:
    path = pending.pop()
    info = os.lstat(path)
    xattrs = {name: os.getxattr(path, name, follow_symlinks=False) for name in sorted(os.listxattr(path, follow_symlinks=False))}
    detail = info.st_rdev
    if stat.S_ISDIR(info.st_mode):
        pending += sorted({os.path.join(path, name) for name in os.listdir(path)} - supplied)
    elif stat.S_ISLNK(info.st_mode):
        detail = os.readlink(path)
    elif stat.S_ISREG(info.st_mode):
        first_name = first_names.setdefault((info.st_dev, info.st_ino), path)
        detail = hashlib.md5(open(path, "rb").read()).hexdigest(), first_name, info.st_nlink, info.st_mtime_ns
    print(path, oct(info.st_mode), info.st_uid, info.st_gid, xattrs, detail)
"#;

const CHANGES: &str = r#"
rm -r /usr/share/doc /var/log /usr/bin/tac; mkdir /var/log; echo new >/var/log/new; mv /usr/share/perl /opt/moved
cd /srv; long=$(printf 'é%.0s' $(seq 100)); mkdir -p $long/$long; echo deep >$long/$long/$long; ln -s $long/$long//$long far
echo x >"$(printf 'odd \377\nname')"; echo a >a; ln a b; ln /usr/bin/env env; mkfifo pipe; truncate -s 5M holes
cp /usr/bin/true capable; setcap cap_net_raw+ep capable; install -m 6750 -o 1234 -g 5678 a setid; mkdir -m 1777 sticky
python3 -Bc 'import os; os.setxattr("a", "user.note", b"\0\n\xff"); os.setxattr("sticky", "user.dir", b"d")'
"#;

#[track_caller]
fn assert_same(ours: &str, theirs: &str) {
    assert!(ours.lines().count() > 5000, "{ours}");
    let difference = ours.lines().zip(theirs.lines()).find(|(ours, theirs)| ours != theirs);
    assert_eq!((difference, ours.lines().count()), (None, theirs.lines().count()));
}

#[test]
fn the_tree_is_what_umoci_unpacks_after_a_pull_a_commit_and_a_push() {
    let (home, registry) = (Home::new(), Registry::start(Auth::Token));
    let (host, debian) =
        (registry.host(), std::env::var("DSEC_TEST_DEBIAN").expect("run ./dev test"));
    home.configure(&format!("store = {:?}", home.scratch("shared")));
    home.log_in(&registry.docker_config());
    home.write(&[("survey.py", SURVEY), ("changes.sh", CHANGES)]);
    let unpack = |name: &str| {
        home.sh(&format!(
            "skopeo copy -q --src-tls-verify=false docker://{host}/{name} oci:{name}:latest
             umoci unpack --image {name}:latest {name}.bundle >&2
             chroot {name}.bundle/rootfs python3 -B - <survey.py"
        ))
    };
    let survey = |mut command: std::process::Command| command.args(["-Bc", SURVEY]).succeeds();

    home.sh(&format!(
        r#"base=$(buildah from scratch); buildah add -q $base {debian} /; buildah commit -q --rm $base base
           next=$(buildah from --pull-never base); root=$(buildah mount $next); chroot $root sh -e <changes.sh
           buildah config --env A=b --workingdir /srv --label l=m --port 80 --cmd 'cat a' $next
           buildah commit -q --rm --tls-verify=false $next docker://{host}/theirs"#
    ));
    let id = home.create(&format!("--image {host}/theirs"));
    let in_sandbox = || survey(home.dsec(&format!("exec {id} -- python3")));
    assert_same(&in_sandbox(), &unpack("theirs"));

    let more =
        "mv /opt/moved /opt/again; rm -r /usr/share/zoneinfo b; echo $A >>a; touch -d @-1.5 holes";
    home.exec(&id, "", more).succeeds();
    home.dsec(&format!("commit {id} ours")).succeeds();
    let digest = home.dsec(&format!("image push ours {host}/ours")).succeeds();
    assert_same(&in_sandbox(), &unpack("ours"));

    assert_eq!(home.dsec("image export ours ours.tar").succeeds(), digest);
    home.dsec("image export ours ours.tar").is_refused(&["exists"]);
    let ran = home.sh(&format!(
        r#"skopeo inspect --config oci-archive:ours.tar | jq -c '.config | [.Labels.l, .ExposedPorts]'
           cd ours.bundle; jq '.process.terminal = false' config.json >new; mv new config.json
           runc --root "$PWD/state" run dsec-test-{id} </dev/null"#
    ));
    assert_eq!(ran, "[\"m\",{\"80\":{}}]\na\nb\n");
}

#[test]
fn a_build_gives_the_files_that_buildah_gives() {
    const DOCKERFILE: &str = r#"
FROM scratch AS base
ADD root.tar.gz /
RUN mkdir -p /w/real && ln -s real /w/link && echo old >/w/file
FROM base
WORKDIR /w
COPY src link/
COPY --chown=app src/*.txt src/deep/ owned/new/
COPY --chown=7:staff src/a.txt file
COPY src/a.txt real
COPY src/to-a followed
COPY root.tar.gz packed/
COPY --from=base /etc/passwd /home ./taken/
RUN rm real/b.txt
"#;
    let home = Home::new();
    home.write(&[
        ("c/Dockerfile", DOCKERFILE),
        ("c/.dockerignore", "src/skipped\n!src/skipped/kept\n**/*.tmp\n"),
        ("c/src/a.txt", "a"),
        ("c/src/b.txt", "b"),
        ("c/src/deep/c", "c"),
        ("c/src/deep/d.tmp", ""),
        ("c/src/skipped/kept", "k"),
        ("c/src/skipped/not", ""),
    ]);
    std::fs::write(home.scratch("c/root.tar"), crate::support::images::busybox().bytes()).unwrap();
    home.sh(
        "gzip c/root.tar; ln -s a.txt c/src/to-a; chmod 751 c/src/deep/c; chown -R 55:66 c/src",
    );
    let survey = "cd /w; find . | sort | xargs stat -c '%N %F %a %u:%g'; find . -type f | sort | xargs md5sum";
    home.dsec("image build c -t ours --kind container").succeeds();
    home.sh("buildah bud -q --isolation chroot --pull-never -t theirs c; buildah push -q theirs oci:theirs");
    home.dsec("image import theirs theirs").succeeds();
    assert_eq!(
        home.run("--image ours", survey).succeeds(),
        home.run("--image theirs", survey).succeeds()
    );
}
