from hvd._compat import not_provided

raise not_provided(__name__)
