//! Real programs in real images.

use std::fs;

use super::Suite;
use crate::support::process::Drive;

cases![
    python_runs_from_the_built_in_image,
    ordinary_software_finds_what_docker_supplies,
    a_repository_is_cloned_edited_and_tested_on_debian,
    sudo_works_on_debian,
];

fn python_runs_from_the_built_in_image(suite: &Suite) {
    assert_eq!(suite.dsec("run", "-- python3 -c print(6*7)").succeeds(), "42\n");
}

fn ordinary_software_finds_what_docker_supplies(suite: &Suite) {
    // This image has none of these itself.
    let sandbox = suite.shared();
    let names = sandbox.sh("
        for name in null zero full random urandom tty ptmx; do test -c /dev/$name; done
        for name in fd/1 stdin stdout stderr pts/ptmx mqueue; do test -e /dev/$name; done
        test -k /dev/shm; test -f /etc/resolv.conf; test -d /sys/devices/system/cpu/cpu0
        grep -q ' /proc proc ' /etc/mtab; grep -q MemTotal /proc/meminfo
        hostname; cat /etc/hostname; echo $HOSTNAME");
    assert_eq!(names, format!("{}\n", sandbox.id).repeat(3));

    let python = "
import os, socket, _multiprocessing
print(socket.gethostbyname('localhost'), socket.gethostbyname(socket.gethostname()))
print(_multiprocessing.SemLock(1, 1, 1, '/lock', True).acquire())
print(os.ttyname(os.openpty()[1]))";
    let found = suite.dsec("run", "-u nobody -- python3 -c").arg(python).succeeds();
    assert_eq!(found, "127.0.0.1 127.0.1.1\nTrue\n/dev/pts/0\n");
}

const MODULE: &str = "import numpy\ndef mean(values):\n    return numpy.sum(values)\n";
const UNIT_TEST: &str = "\
import unittest, stats
class Mean(unittest.TestCase):
    def test_mean(self):
        self.assertEqual(stats.mean([1, 2, 6]), 3)
";

fn a_repository_is_cloned_edited_and_tested_on_debian(suite: &Suite) {
    let project = suite.home.scratch("project");
    fs::create_dir(&project).unwrap();
    fs::write(project.join("stats.py"), MODULE).unwrap();
    fs::write(project.join("test_stats.py"), UNIT_TEST).unwrap();
    let sandbox = suite.create("--image debian -w /work");
    sandbox.cp("project @:/origin").succeeds();
    sandbox.sh("cd /origin; git init -q; git add .
        git -c user.name=Test -c user.email=test@localhost commit -qm Start");

    sandbox.sh("git clone -q /origin .");
    let test = || sandbox.exec("", "python3 -m unittest").finish();
    test().exits_with(1).says(&["9", "!= 3", "FAILED (failures=1)"]);
    sandbox.sh("sed -i s/numpy.sum/numpy.mean/ stats.py");
    test().exits_with(0).says(&["Ran 1 test", "OK"]);
    assert_eq!(sandbox.sh("git diff --name-only"), "stats.py\n");
}

fn sudo_works_on_debian(suite: &Suite) {
    let sandbox = suite.create("--image debian");
    sandbox.sh("useradd dev; echo 'dev ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/dev");
    let finished = sandbox.exec("-u dev", "id -un; sudo id -un").finish().exits_with(0);
    assert_eq!((finished.text(), finished.stderr), ("dev\nroot\n".into(), String::new()));
}
