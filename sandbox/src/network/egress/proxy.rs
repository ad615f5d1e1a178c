//! The HTTP proxy that this host must use, if any.

use cinderbox_relay::Proxy;
use cinderbox_rootfs::source::registry::proxy_exceptions;
use hyper::Uri;
use hyper_util::client::proxy::matcher::Matcher;

use crate::types::policy::{ProxySettings, Target};

/// `HTTP_PROXY` is for port 80, and `HTTPS_PROXY` for all others.
pub fn choose(proxy_settings: &ProxySettings, target: &Target, port: u16) -> Result<Option<Proxy>, String> {
    let (variable, address) = match port {
        80 => ("HTTP_PROXY", &proxy_settings.http_proxy),
        _ => ("HTTPS_PROXY", &proxy_settings.https_proxy),
    };
    let Some(address) = address else { return Ok(None) };
    let exceptions = proxy_exceptions(proxy_settings.no_proxy.as_deref().unwrap_or_default());
    let uri: Uri = format!("https://{}", target.with_port(port)).parse().map_err(|_| "no URL can name it")?;
    let through = |proxy: &str| Matcher::builder().all(proxy).no(&exceptions).build().intercept(&uri);
    // The matcher takes a proxy that it cannot read for none, so a good one shows whether the host is excepted.
    if exceptions.split(',').any(|host| host == "*") || through("http://proxy").is_none() {
        return Ok(None);
    }
    let proxy = through(address.trim()).and_then(|found| {
        let has_tls = ["http", "https"].iter().position(|scheme| found.uri().scheme_str() == Some(scheme))? == 1;
        let (host, port) = Target::from_authority(found.uri().authority()?.as_str().as_bytes()).ok()?;
        let port = port.unwrap_or(if has_tls { 443 } else { 80 });
        let credentials = found.basic_auth().map(|login| login.as_bytes().to_vec().into());
        Some(Proxy { host, port, has_tls, credentials })
    });
    // The value may hold a password.
    proxy.map(Some).ok_or(format!("{variable} or ALL_PROXY names no HTTP proxy; set it to http://HOST:PORT"))
}
