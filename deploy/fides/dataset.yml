# Fides needs a collection for each step in config.yml. None has a data category, since none reads data from the site.
dataset:
  - fides_key: <instance_fides_key>
    name: splitaudit
    description: The steps of an erasure on a splitaudit site.
    collections:
      - name: opening
        fields:
          - name: subject
            fides_meta: {primary_key: true}
      - name: waiting
        fields:
          - name: subject
            fides_meta: {primary_key: true}
      - name: confirming
        fields:
          - name: subject
            fides_meta: {primary_key: true}
