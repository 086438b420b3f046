//! `ARG`, `ENV` and expansion.

use crate::{config, env, map, try_build};

#[test]
fn words_expand_as_in_docker() {
    for (word, expected) in [
        ("$V.${V}x$Vx", "foobarbaz.foobarbazx"),
        (r#"'$V'"$V"\$V"#, "$Vfoobarbaz$V"),
        (r#""a\"b\n\\"\ c"#, r#"a"b\n\ c"#),
        ("$1x$/$", "x$/$"),
        ("${NONE:-a}${EMPTY:-b}${V:-c}", "abfoobarbaz"),
        ("${NONE-a}${EMPTY-b}", "a"),
        ("${NONE:+a}${EMPTY:+b}${V:+c}", "c"),
        ("${NONE+a}${EMPTY+b}", "b"),
        ("${EMPTY?}${V:?}", "foobarbaz"),
        ("${NONE:-${EMPTY:-\"}\"}}", "}"),
        ("${V#f*b},${V##f*b},${V#x}", "arbaz,az,foobarbaz"),
        ("${V%b*},${V%%b*},${V%?}", "foobar,foo,foobarba"),
        ("${V/ba/fo},${V//ba/fo},${V/o*a/}", "fooforbaz,fooforfoz,fz"),
        (r"${P##*/},${P//\//-},${P%\*},${P#?}", "b*,é-b*,é/b,/b*"),
    ] {
        let config = config(&format!("ARG V=foobarbaz EMPTY= NONE P=é/b*\nLABEL x={word}"));
        assert_eq!(config.labels["x"], expected, "{word}");
    }
}

#[test]
fn env_has_two_forms_and_sees_the_values_from_before_its_line() {
    let config = config("ENV A one  \"two\" =\nENV LANG=de B=\"$LANG x\" \\\n C= D=a=b");
    assert_eq!(config.env, ["PATH=/bin", "LANG=de", "A=one  two =", "B=C x", "C=", "D=a=b"]);
}

#[test]
fn a_global_argument_reaches_a_stage_that_declares_it() {
    let file = "ARG A=1 B=${A}2 HIDDEN=3\nARG TARGETOS\nFROM a\nARG B C=$B$A D E=5 TARGETARCH TARGETOS\nRUN x";
    let (steps, config) = try_build(file, &[("E", "$given"), ("UNDECLARED", "6")]).unwrap();
    let expected = [
        ("B", "12"),
        ("C", "12"),
        ("E", "$given"),
        ("LANG", "C"),
        ("PATH", "/bin"),
        ("TARGETARCH", "amd64"),
        ("TARGETOS", "linux"),
    ];
    assert_eq!(env(&steps[0].action), &map(&expected));
    assert_eq!(config.env, ["PATH=/bin", "LANG=C"]);
}

#[test]
fn env_wins_over_an_argument() {
    let (steps, _) = try_build("FROM a\nARG V\nENV V=env-$V\nARG V\nRUN x", &[("V", "1")]).unwrap();
    assert_eq!(env(&steps[0].action)["V"], "env-1");
}

#[test]
fn proxies_reach_commands_but_not_the_image() {
    let file = "FROM a\nLABEL seen=$https_proxy\nRUN x";
    let (steps, config) = try_build(file, &[("https_proxy", "p")]).unwrap();
    assert_eq!(env(&steps[0].action)["https_proxy"], "p");
    assert_eq!((config.env.len(), config.labels["seen"].as_str()), (2, ""));
}

#[test]
fn an_image_without_a_path_gets_the_default() {
    let (_, config) = try_build("FROM scratch\nENV PATH=/x:$PATH", &[]).unwrap();
    assert_eq!(
        config.env,
        ["PATH=/x:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"]
    );
}

#[test]
fn one_variable_may_hold_several_ports() {
    let ports = config("ARG P=\"1 2-3/udp\"\nEXPOSE $P $NONE 8080:80").ports;
    assert_eq!(Vec::from_iter(ports), ["1/tcp", "2/udp", "3/udp", "80/tcp"]);
}
