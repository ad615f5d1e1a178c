//! Answers a registry's challenge, with a password or with a token from the server that it names.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http_auth::{ChallengeParser, ChallengeRef};
use reqwest::header::{CONTENT_TYPE, HeaderMap, HeaderValue, WWW_AUTHENTICATE};
use reqwest::{StatusCode, Url};
use serde::Deserialize;

use super::credentials::{Found, Login};
use super::{Attempt, Registry};

/// How often one request may drop its token.
const MAX_RENEWALS: u32 = 4;

#[derive(Default)]
pub struct Session {
    /// Looked up when the registry first asks.
    pub login: Option<Found>,
    pub authorization: Option<HeaderValue>,
}

/// What one request has tried so far.
#[derive(Default)]
pub struct Renewals {
    count: u32,
    /// A password, or a token from a file, will do no better a second time.
    has_sent_login: bool,
    /// What the last challenge asked for.
    scopes: Option<Vec<String>>,
}

#[derive(Deserialize)]
struct Grant {
    token: Option<String>,
    access_token: Option<String>,
}

fn parameter(challenge: &ChallengeRef<'_>, wanted: &str) -> Option<String> {
    challenge.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, value)| value.to_unescaped())
}

impl Registry {
    /// Drops the authorization that got a 401 with these `headers`, and gets another. False if no other will help.
    pub(super) async fn renew(
        &self,
        session: &mut Session,
        headers: &HeaderMap,
        tried: &mut Renewals,
    ) -> Attempt<bool> {
        if tried.count == MAX_RENEWALS || tried.has_sent_login {
            return Ok(false);
        }
        tried.count += 1;
        let had_token = session.authorization.take().is_some_and(|value| value.as_bytes().starts_with(b"Bearer "));
        let headers = headers.get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
        let mut challenges = headers.flat_map(|header| ChallengeParser::new(header).map_while(Result::ok));
        let bearer = challenges.find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"));
        // Some registries name their token server only to a request that has no token.
        if had_token && bearer.as_ref().is_none_or(|challenge| parameter(challenge, "realm").is_none()) {
            return Ok(true);
        }
        let found = session.login.get_or_insert_with(|| Found::find(&self.reference));
        tried.has_sent_login = bearer.is_none() || matches!(found.login, Login::AccessToken(_));
        let text = match (bearer, &found.login) {
            (_, Login::AccessToken(token)) => format!("Bearer {token}"),
            (Some(challenge), _) => {
                let scopes = self.scopes(&challenge, tried);
                format!("Bearer {}", self.fetch_token(&challenge, scopes, found).await?)
            }
            (None, Login::Password { user, password }) => {
                format!("Basic {}", STANDARD.encode(format!("{user}:{password}")))
            }
            (None, _) => return Ok(false),
        };
        let mut value = HeaderValue::try_from(text).map_err(|_| self.misbehaved("gave a token that is not valid"))?;
        value.set_sensitive(true);
        session.authorization = Some(value);
        Ok(true)
    }

    /// Those that the challenge names. The repository's own is added if it names none, or ones that did not suffice.
    fn scopes(&self, challenge: &ChallengeRef<'_>, tried: &mut Renewals) -> Vec<String> {
        let pull = format!("repository:{}:pull", self.reference.repository);
        let own = if self.settings.push { format!("{pull},push") } else { pull.clone() };
        let named = parameter(challenge, "scope").unwrap_or_default();
        // A push begins by reading, and a repository that does not exist yet may be readable only to its creator.
        let widen = |scope: &str| if scope == pull { own.clone() } else { scope.to_owned() };
        let mut scopes: Vec<_> = named.split_whitespace().map(widen).collect();
        let is_repeated = tried.scopes.replace(scopes.clone()).is_some_and(|last| last == scopes);
        if (scopes.is_empty() || is_repeated) && !scopes.contains(&own) {
            scopes.push(own);
        }
        scopes
    }

    async fn fetch_token(&self, challenge: &ChallengeRef<'_>, scopes: Vec<String>, found: &Found) -> Attempt<String> {
        let realm = parameter(challenge, "realm").and_then(|realm| Url::parse(&realm).ok());
        let (realm, login) = (realm.ok_or_else(|| self.misbehaved("names no token server"))?, &found.login);
        let mut fields: Vec<_> = match login {
            // OAuth has one field for all of them.
            Login::IdentityToken(_) => vec![("scope", scopes.join(" "))],
            _ => scopes.into_iter().map(|scope| ("scope", scope)).collect(),
        };
        fields.extend(parameter(challenge, "service").map(|service| ("service", service)));
        let request = match login {
            Login::IdentityToken(token) => {
                let grant = [("grant_type", "refresh_token"), ("client_id", "cinderbox"), ("refresh_token", token)];
                // A form is encoded as a query is.
                let mut form = self.base.clone();
                form.query_pairs_mut().extend_pairs(&fields).extend_pairs(grant);
                let request = self.client.post(realm).header(CONTENT_TYPE, "application/x-www-form-urlencoded");
                request.body(form.query().unwrap_or_default().to_owned())
            }
            Login::Password { user, password } => {
                self.client.get(realm).query(&fields).basic_auth(user, Some(password))
            }
            _ => self.client.get(realm).query(&fields),
        };
        let response = self.follow(request.build().map_err(|error| self.broken(&error))?).await?;
        match response.status() {
            status if status.is_success() => {}
            // OAuth's answer to a refresh token that is no longer good.
            StatusCode::BAD_REQUEST if matches!(login, Login::IdentityToken(_)) => {
                return Err(self.denial(Some(found), "").into());
            }
            _ => return Err(self.refusal("token service", response, Some(found)).await),
        }
        let grant = serde_json::from_slice::<Grant>(&self.body("a token", response).await?).ok();
        let token = grant.and_then(|grant| grant.token.filter(|token| !token.is_empty()).or(grant.access_token));
        Ok(token.ok_or_else(|| self.misbehaved("has a token server that gave no token"))?)
    }
}
