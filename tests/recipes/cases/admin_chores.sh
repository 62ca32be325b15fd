# shellcheck shell=bash
# The steps of a typical set-up script work.

work() {
  sudo groupadd builders
  sudo usermod --append --groups builders "$(sudo logname)"
  sg builders -c 'id --name --group'
  echo '127.0.0.1 database' | quietly sudo tee --append /etc/hosts
  getent hosts database | wc --lines
  quietly sudo update-alternatives --install /usr/bin/say say /bin/echo 1
  sudo ldconfig
  say finished
}

expected() {
  printf 'builders\n1\nfinished\n'
}
