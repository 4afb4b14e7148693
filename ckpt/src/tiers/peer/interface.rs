//! Which node this is, and the network interface on which the job's other nodes can reach it.

use std::{env, ffi::CStr, fs, io, net::IpAddr, path::PathBuf, ptr};

use shardmill_store::{Error, Result, decode_text};

/// The variables that name interfaces. The first that matches one decides.
const VARIABLES: [&str; 2] = ["NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"];
/// The order in which NCCL looks when no variable is set, in the syntax of its variable.
const DEFAULT_ORDER: [&str; 5] = ["ib", "^docker,lo,virbr", "docker", "virbr", "lo"];

/// A network interface that is up, with one of its addresses.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Interface {
    /// Such as `eth0`.
    pub name: String,
    /// It is never a link-local IPv6 address, which means nothing on another machine.
    pub address: IpAddr,
}

/// The name of this rank's node: `SHARDMILL_NODE`, or else the host name.
pub fn node_name() -> String {
    variable("SHARDMILL_NODE").unwrap_or_else(|| {
        let mut name = [0_u8; 256];
        // SAFETY: it writes no more than the given length, which spares the last zero.
        unsafe { libc::gethostname(name.as_mut_ptr().cast(), name.len() - 1) };
        CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into()
    })
}

/// The interface that `NCCL_SOCKET_IFNAME` or `GLOO_SOCKET_IFNAME` names, or else the one that NCCL
/// would choose. The host name plays no part, since it often resolves to loopback.
pub fn job_interface() -> Result<Interface> {
    let all = interfaces().map_err(|error| Error::io("list", "the network interfaces", &error))?;
    let files = nccl_files();
    choose(all, |name| variable(name).or_else(|| files.iter().find_map(|text| setting(text, name))))
}

/// The address of [`job_interface`].
pub fn job_address() -> Result<IpAddr> {
    Ok(job_interface()?.address)
}

fn variable(name: &str) -> Option<String> {
    env::var(name).ok().filter(|value| !value.is_empty())
}

/// The texts from which NCCL takes what the environment does not set, the user's first.
fn nccl_files() -> Vec<String> {
    let own = variable("NCCL_CONF_FILE").map(PathBuf::from);
    let own = own.or_else(|| Some(env::home_dir()?.join(".nccl.conf")));
    let read =
        |path: PathBuf| Some(decode_text(&fs::read(&path).ok()?, path.display()).ok()?.into());
    own.into_iter().chain(["/etc/nccl.conf".into()]).filter_map(read).collect()
}

fn setting(file: &str, name: &str) -> Option<String> {
    let mut values = file.lines().filter_map(|line| line.strip_prefix(name)?.strip_prefix('='));
    values.next().filter(|value| !value.is_empty()).map(String::from)
}

fn choose(mut all: Vec<Interface>, variable: impl Fn(&str) -> Option<String>) -> Result<Interface> {
    match variable("NCCL_SOCKET_FAMILY").as_deref() {
        Some("AF_INET") => all.retain(|interface| interface.address.is_ipv4()),
        Some("AF_INET6") => all.retain(|interface| interface.address.is_ipv6()),
        _ => all.sort_by_key(|interface| interface.address.is_ipv6()),
    }
    let find = |pattern: &str| all.iter().find(|it| matches(pattern, &it.name)).cloned();
    let [nccl, gloo] = VARIABLES.map(&variable);
    let found = match (&nccl, &gloo) {
        (None, None) => DEFAULT_ORDER.into_iter().find_map(find),
        // gloo takes whole names, where NCCL takes their beginnings.
        _ => nccl.as_deref().and_then(find).or_else(|| find(&format!("={}", gloo?))),
    };
    found.ok_or_else(|| {
        let set = VARIABLES.map(|name| variable(name).map(|value| format!("{name}={value}")));
        let wanted = match Vec::from_iter(set.into_iter().flatten()).join(" or ") {
            set if set.is_empty() => "has an address".into(),
            set => format!("matches {set}"),
        };
        let names = Vec::from_iter(all.iter().map(|it| format!("{} ({})", it.name, it.address)));
        let message = format!("no network interface {wanted}; those up are [{}]", names.join(", "));
        Error::invalid(message).with_hint("set NCCL_SOCKET_IFNAME to one that the nodes share")
    })
}

/// A pattern lists prefixes, or whole names after `=`. A `^` before it all makes it exclude them.
fn matches(pattern: &str, name: &str) -> bool {
    let excluded = pattern.strip_prefix('^');
    let list = excluded.unwrap_or(pattern);
    let whole = list.strip_prefix('=');
    let mut entries = whole.unwrap_or(list).split(',').filter(|entry| !entry.is_empty());
    let fits = |entry| if whole.is_some() { name == entry } else { name.starts_with(entry) };
    entries.any(fits) != excluded.is_some()
}

/// In the system's order.
fn interfaces() -> io::Result<Vec<Interface>> {
    let mut first = ptr::null_mut();
    // SAFETY: it only stores the head of a new list.
    if unsafe { libc::getifaddrs(&mut first) } != 0 {
        return Err(io::Error::last_os_error());
    }
    let mut found = Vec::new();
    let mut next = first;
    // SAFETY: each link is null or an entry, which lives until the list is freed.
    while let Some(entry) = unsafe { next.as_ref() } {
        next = entry.ifa_next;
        // SAFETY: an entry's address is null or of its family's type.
        let address = unsafe { address_at(entry.ifa_addr) };
        if let Some(address) = address.filter(|_| entry.ifa_flags & libc::IFF_RUNNING as u32 != 0) {
            // SAFETY: an entry's name ends with a zero.
            let name = unsafe { CStr::from_ptr(entry.ifa_name) }.to_string_lossy().into();
            found.push(Interface { name, address });
        }
    }
    // SAFETY: the list came from `getifaddrs`, and nothing borrows from it any more.
    unsafe { libc::freeifaddrs(first) };
    Ok(found)
}

/// # Safety
///
/// `socket` must be null, or point to a whole address of the family that it names.
unsafe fn address_at(socket: *const libc::sockaddr) -> Option<IpAddr> {
    // SAFETY: the caller promises all three reads.
    unsafe {
        match i32::from(socket.as_ref()?.sa_family) {
            libc::AF_INET => {
                let socket = socket.cast::<libc::sockaddr_in>().read_unaligned();
                Some(socket.sin_addr.s_addr.to_ne_bytes().into())
            }
            libc::AF_INET6 => {
                let socket = socket.cast::<libc::sockaddr_in6>().read_unaligned();
                let address = std::net::Ipv6Addr::from(socket.sin6_addr.s6_addr);
                (!address.is_unicast_link_local()).then_some(address.into())
            }
            _ => None,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `names` are the interfaces, with a `6` before those of IPv6. `set` is the environment.
    fn chosen(names: &str, set: &[(&str, &str)]) -> Result<String> {
        let interface = |name: &str| Interface {
            name: name.trim_start_matches('6').into(),
            address: if name.starts_with('6') { [1_u8; 16].into() } else { [1_u8; 4].into() },
        };
        let variable = |name: &str| set.iter().find(|it| it.0 == name).map(|it| it.1.into());
        Ok(choose(names.split(' ').map(interface).collect(), variable)?.name)
    }

    #[test]
    fn the_interface_is_the_one_that_nccl_would_choose() -> Result<()> {
        let [nccl, gloo] = VARIABLES;
        assert_eq!(chosen("lo docker0 virbr0 eth0 ibs5", &[])?, "ibs5");
        assert_eq!(chosen("lo docker0 virbr0 6eth0 eth1", &[])?, "eth1");
        assert_eq!(chosen("lo 6eth0", &[])?, "eth0");
        assert_eq!(chosen("lo", &[])?, "lo");
        assert_eq!(chosen("eth0 6eth1", &[("NCCL_SOCKET_FAMILY", "AF_INET6")])?, "eth1");
        for (pattern, name) in
            [("eth1", "eth10"), ("=eth1,x", "eth1"), ("^lo,eth", "ib0"), ("^=lo,eth10", "eth1")]
        {
            assert_eq!(chosen("lo eth10 eth1 ib0", &[(nccl, pattern), (gloo, "lo")])?, name);
        }
        assert_eq!(chosen("lo eth10 eth1", &[(nccl, "bond"), (gloo, "eth1")])?, "eth1");
        let error = chosen("lo eth0", &[(nccl, "bond")]).map_err(|error| error.to_string());
        assert!(error.is_err_and(|it| it.contains("IFNAME=bond") && it.contains("eth0 (1.1.1.1)")));
        Ok(())
    }

    #[test]
    fn the_system_lists_loopback() -> io::Result<()> {
        let is_loopback = |it: &Interface| it.name.starts_with("lo") && it.address.is_loopback();
        assert!(interfaces()?.iter().any(is_loopback));
        Ok(())
    }
}
