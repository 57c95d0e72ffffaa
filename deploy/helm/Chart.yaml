apiVersion: v2
name: splitaudit
description: The servers of a splitaudit site
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0"
