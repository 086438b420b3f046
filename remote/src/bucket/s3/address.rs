//! Where an `s3://` URL leads.

use rusty_s3::{Bucket, UrlStyle};
use url::Url;

/// The bucket, and the prefix of every key in it, which is empty or ends with a slash.
pub(super) fn parse(
    url: &Url,
    variable: &dyn Fn(&str) -> Option<String>,
) -> Result<(Bucket, String), &'static str> {
    if has_login(url) {
        return Err("keys belong in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
    }
    let name = url.host_str().filter(|name| is_name(name) && url.port().is_none());
    let name = name.ok_or("it does not begin with the name of a bucket")?;
    let prefix = match url.path().trim_matches('/') {
        "" => String::new(),
        path if path.split('/').all(is_name) && url.fragment().is_none() => format!("{path}/"),
        _ => return Err("a prefix has only letters, digits, '.', '_' and '-' between its slashes"),
    };

    let mut endpoint = variable("AWS_ENDPOINT_URL_S3").or_else(|| variable("AWS_ENDPOINT_URL"));
    let mut region = variable("AWS_REGION").or_else(|| variable("AWS_DEFAULT_REGION"));
    for (option, value) in url.query_pairs() {
        match &*option {
            "endpoint" => endpoint = Some(value.into_owned()),
            "region" => region = Some(value.into_owned()),
            _ => return Err("its only options are endpoint and region"),
        }
    }
    let region = region.unwrap_or_else(|| super::DEFAULT_REGION.to_owned());
    if !is_name(&region) {
        return Err("its region is malformed");
    }

    // Amazon's certificates cover one label before the endpoint, so a name with a dot cannot go there.
    let style = if endpoint.is_some() || name.contains('.') {
        UrlStyle::Path
    } else {
        UrlStyle::VirtualHost
    };
    let endpoint = endpoint.unwrap_or_else(|| {
        let suffix = if region.starts_with("cn-") { ".cn" } else { "" };
        format!("https://s3.{region}.amazonaws.com{suffix}")
    });
    let bucket = Url::parse(&format!("{}/", endpoint.trim_end_matches('/')))
        .ok()
        .filter(|url| !has_login(url) && url.query().or(url.fragment()).is_none())
        .and_then(|endpoint| Bucket::new(endpoint, style, name.to_owned(), region).ok())
        .ok_or("its bucket's name, or its endpoint, is malformed (an endpoint is http:// or https:// and a host)")?;
    Ok((bucket, prefix))
}

fn has_login(url: &Url) -> bool {
    !url.username().is_empty() || url.password().is_some()
}

fn is_name(text: &str) -> bool {
    !matches!(text, "" | "." | "..")
        && text.bytes().all(|b| b.is_ascii_alphanumeric() || b"._-".contains(&b))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve(url: &str, variables: &[(&str, &str)]) -> String {
        let variable = |name: &str| variables.iter().find(|v| v.0 == name).map(|v| v.1.to_owned());
        let (bucket, prefix) = parse(&Url::parse(url).unwrap(), &variable).unwrap();
        format!("{}{prefix} {}", bucket.base_url(), bucket.region())
    }

    #[test]
    fn amazon_is_the_default_and_gets_the_bucket_in_the_host_name() {
        assert_eq!(resolve("s3://pail", &[]), "https://pail.s3.us-east-1.amazonaws.com/ us-east-1");
        assert_eq!(
            resolve("s3://a.pail/x/y/", &[("AWS_DEFAULT_REGION", "eu-west-1")]),
            "https://s3.eu-west-1.amazonaws.com/a.pail/x/y/ eu-west-1"
        );
    }

    #[test]
    fn the_url_comes_before_the_variables_and_the_specific_before_the_general() {
        let variables = [
            ("AWS_ENDPOINT_URL", "http://general"),
            ("AWS_ENDPOINT_URL_S3", "http://specific/s3"),
            ("AWS_DEFAULT_REGION", "general"),
            ("AWS_REGION", "specific"),
        ];
        assert_eq!(resolve("s3://pail", &variables), "http://specific/s3/pail/ specific");
        assert_eq!(
            resolve("s3://pail?endpoint=http://own:9000&region=own", &variables),
            "http://own:9000/pail/ own"
        );
    }
}
