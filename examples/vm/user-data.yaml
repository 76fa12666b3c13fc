#cloud-config
write_files:
  - path: /etc/systemd/system/files.service
    content: |
      [Unit]
      After=cloud-config.target

      [Service]
      ExecStartPre=/bin/sh -c 'date >> /srv/files/boots'
      ExecStart=/usr/bin/python3 -m http.server 80 --directory /srv/files

      [Install]
      WantedBy=multi-user.target
runcmd:
  - [systemctl, enable, --now, --no-block, files.service]
