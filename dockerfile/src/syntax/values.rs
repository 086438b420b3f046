//! The values that have a syntax of their own. Each is checked with the file if it is constant, and
//! otherwise once it is expanded.

use std::ops::RangeInclusive;

use crate::error::{excerpt, fail};
use crate::{Result, Wildcard, limits};

const SIGNALS: &str = "HUP INT QUIT ILL TRAP ABRT IOT BUS FPE KILL USR1 SEGV USR2 PIPE ALRM TERM \
    STKFLT CHLD CLD CONT STOP TSTP TTIN TTOU URG XCPU XFSZ VTALRM PROF WINCH IO POLL PWR SYS RTMIN RTMAX";

/// `--chmod`. An empty one, as from an unset variable, is none.
pub fn mode(text: &str) -> Result<Option<u32>> {
    match u32::from_str_radix(text, 8) {
        _ if text.is_empty() => Ok(None),
        Ok(mode) if mode <= 0o7777 && !text.starts_with('+') => Ok(Some(mode)),
        _ => fail!("--chmod={} is not supported; give an octal mode, such as 755", excerpt(text)),
    }
}

/// One word of `EXPOSE`, as its ports and their protocol.
pub fn ports(text: &str) -> Result<(RangeInclusive<u16>, &'static str)> {
    let parse = || {
        let (numbers, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
        let protocol =
            ["tcp", "udp", "sctp"].into_iter().find(|p| p.eq_ignore_ascii_case(protocol))?;
        // Docker accepts the host's side of `8080:80`, and drops it.
        let numbers = numbers.rsplit(':').next()?;
        let (first, last) = numbers.split_once('-').unwrap_or((numbers, numbers));
        let range = first.parse().ok()?..=last.parse().ok()?;
        (!range.is_empty()).then_some((range, protocol))
    };
    match parse() {
        Some(ports) => Ok(ports),
        None => fail!("`{}` is not a port; write it as 80, 53/udp or 8000-8010", excerpt(text)),
    }
}

pub fn check_signal(text: &str) -> Result<()> {
    let capitals = text.to_ascii_uppercase();
    let name = capitals.strip_prefix("SIG").unwrap_or(&capitals);
    let is_up_to = |text: &str, last: u8| text.parse().is_ok_and(|n: u8| (1..=last).contains(&n));
    let offset = name.strip_prefix("RTMIN+").or(name.strip_prefix("RTMAX-"));
    if SIGNALS.split(' ').any(|known| known == name)
        || is_up_to(text, 64)
        || offset.is_some_and(|offset| is_up_to(offset, 15))
    {
        return Ok(());
    }
    fail!("`{}` is not a signal; give a name or a number, such as SIGTERM or 15", excerpt(text))
}

/// Needs only the start of a source.
pub fn check_is_local(source: &str) -> Result<()> {
    let is_git = source.starts_with("git@") && source.contains(':');
    let scheme = source.split_once("://").map(|(scheme, _)| scheme.to_ascii_lowercase());
    if is_git || matches!(scheme.as_deref(), Some("http" | "https" | "git" | "ssh")) {
        // The source is not shown, as a URL may hold a password.
        fail!(
            "URLs and git repositories are not supported as sources of ADD or COPY; \
             put the files in the build context, or fetch them in a RUN step"
        );
    }
    Ok(())
}

pub fn check_source(source: &str) -> Result<()> {
    check_is_local(source)?;
    limits::check(source.len(), limits::PATH_BYTES, "bytes in a path")?;
    source.split('/').try_for_each(|component| Wildcard::new(component).map(drop))
}
