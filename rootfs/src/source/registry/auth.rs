//! Answers a registry's challenge, with a password or with a token from the server that it names.

use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use http_auth::{ChallengeParser, ChallengeRef};
use reqwest::header::{CONTENT_TYPE, HeaderValue, WWW_AUTHENTICATE};
use reqwest::{Response, StatusCode, Url};
use serde::Deserialize;

use super::credentials::Login;
use super::{Attempt, Registry};

#[derive(Deserialize)]
struct Grant {
    token: Option<String>,
    access_token: Option<String>,
}

impl Registry {
    /// The `Authorization` with which to repeat the request that got `refusal`.
    pub(super) async fn sign_in(&self, refusal: Response, login: &Login) -> Attempt<HeaderValue> {
        let headers = refusal.headers().get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok());
        let mut challenges = headers.flat_map(|header| ChallengeParser::new(header).map_while(Result::ok));
        let bearer = challenges.find(|challenge| challenge.scheme.eq_ignore_ascii_case("bearer"));
        let text = match (bearer, login) {
            (_, Login::AccessToken(token)) => format!("Bearer {token}"),
            (Some(challenge), _) => format!("Bearer {}", self.fetch_token(&challenge, login).await?),
            (None, Login::Password { user, password }) => {
                format!("Basic {}", STANDARD.encode(format!("{user}:{password}")))
            }
            (None, _) => return Err(self.denial(Some(login), "").into()),
        };
        let mut value = HeaderValue::try_from(text).map_err(|_| self.misbehaved("gave a token that is not valid"))?;
        value.set_sensitive(true);
        Ok(value)
    }

    async fn fetch_token(&self, challenge: &ChallengeRef<'_>, login: &Login) -> Attempt<String> {
        let parameter = |wanted: &str| {
            challenge.params.iter().find(|(name, _)| name.eq_ignore_ascii_case(wanted)).map(|(_, it)| it.to_unescaped())
        };
        let realm = parameter("realm").and_then(|realm| Url::parse(&realm).ok());
        let realm = realm.ok_or_else(|| self.misbehaved("names no token server"))?;
        let rights = if self.settings.push { "pull,push" } else { "pull" };
        let mut fields = vec![("scope", format!("repository:{}:{rights}", self.reference.repository))];
        fields.extend(parameter("service").map(|service| ("service", service)));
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
                return Err(self.denial(Some(login), "").into());
            }
            _ => return Err(self.refusal("token service", response, Some(login)).await),
        }
        let grant = serde_json::from_slice::<Grant>(&self.body("a token", response).await?).ok();
        let token = grant.and_then(|grant| grant.token.filter(|token| !token.is_empty()).or(grant.access_token));
        Ok(token.ok_or_else(|| self.misbehaved("has a token server that gave no token"))?)
    }
}
