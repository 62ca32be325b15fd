//! Proposes a Docker daemon for a project's Compose files, and the image of its development container.

use vmtool_base::text;
use vmtool_settings::Settings;
use vmtool_settings::config::{Config, DockerImage};
use vmtool_settings::image_name::ImageName;
use vmtool_settings::project_containers::{Mention, ProjectContainers};

use super::Proposal;

/// The most images that are taken from a project. Each is loaded when the daemon starts.
const MAX_IMAGES: usize = 20;

impl Proposal {
    /// Adds what the project's container files call for, unless the settings or the project's own `config` have it.
    pub fn add_containers(&mut self, settings: &Settings, config: &Config) {
        let found = ProjectContainers::find(settings.workspace());
        for file in &found.malformed {
            self.advice.push(format!("{} could not be parsed, so its images are left out", file.display()));
        }
        if let Some(mention) = found.development_image.filter(|_| settings.image().or(config.image.as_ref()).is_none())
        {
            // A path would make the host read a file of the project's choice.
            if let Ok(ImageName::Registry(_)) = mention.name.parse() {
                self.add_reason("  image", &mention, "to work in, in place of the host's tools");
                self.additions.image = Some(mention.name);
            } else {
                self.advise_about(&mention, "it is not the name of an image in a registry");
            }
        }
        let Some(compose_file) = found.compose_files.first().filter(|_| !settings.refuses_docker()) else { return };
        if !settings.has_docker() && config.docker.is_none() {
            let mention = Mention { name: "a daemon in the VM".to_owned(), file: compose_file.clone() };
            self.add_reason("  docker", &mention, "to run the services");
            self.additions.docker = true;
            if self.additions.image.is_some() {
                self.advice
                    .push("the daemon's programs come from the image, which must have Docker installed".to_owned());
            }
        }
        let mut known: Vec<_> =
            settings.docker_images().iter().chain(&config.docker_images).map(DockerImage::image_name).collect();
        for mention in &found.service_images {
            match mention.name.parse::<DockerImage>() {
                Ok(image) if known.contains(&image.image_name()) => {}
                Ok(_) if self.additions.docker_images.len() == MAX_IMAGES => {
                    return self
                        .advice
                        .push(format!("the project names more than {MAX_IMAGES} images, and the rest are left out"));
                }
                Ok(image) => {
                    known.push(image.image_name());
                    self.add_reason("  docker image", mention, "for a service");
                    self.additions.docker_images.push(image.to_string());
                }
                Err(_) if self.advice.len() > MAX_IMAGES => {}
                Err(_) => self.advise_about(
                    mention,
                    "it has a digest or a variable; allow its registry, so that Docker can pull it",
                ),
            }
        }
    }

    fn add_reason(&mut self, kind: &str, Mention { name, file }: &Mention, purpose: &str) {
        let source = text::one_line(&file.to_string_lossy());
        self.reasons.push([kind.to_owned(), name.clone(), format!("{purpose} (from the project: {source})")]);
    }

    fn advise_about(&mut self, Mention { name, file }: &Mention, problem: &str) {
        self.advice.push(format!("the image {} (from {}) is left out: {problem}", text::excerpt(name), file.display()));
    }
}
